import asyncio

from inferq_gateway.convoy import Convoy


def test_callers_are_held_only_while_more_are_under_way():
    async def scenario():
        convoy, inside, done = Convoy(), [], asyncio.Event()

        async def call(number):
            async with convoy:
                inside.append(number)
                await done.wait()

        tasks = [asyncio.create_task(call(number)) for number in range(5)]
        await asyncio.sleep(0)
        assert 0 in inside and 4 not in inside
        while len(inside) < 5:  # Nobody joins the last one, who must go all the same.
            await asyncio.sleep(0.001)
        done.set()
        await asyncio.gather(*tasks)

    asyncio.run(scenario())
