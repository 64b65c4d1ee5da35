import asyncio

from inferq_gateway.convoy import Convoy


def test_callers_are_held_only_under_load_and_not_for_ever():
    async def scenario():
        convoy, inside, done = Convoy(), [], asyncio.Event()

        async def call(number):
            async with convoy.joined():
                inside.append(number)
                await done.wait()

        tasks = [asyncio.create_task(call(number)) for number in range(3)]
        await asyncio.sleep(0)
        assert inside == [0, 1]
        while len(inside) < 3:  # Nobody joins the last one, who must go all the same.
            await asyncio.sleep(0.001)
        done.set()
        await asyncio.gather(*tasks)

    asyncio.run(scenario())
