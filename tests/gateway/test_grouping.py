import asyncio

from inferq_gateway.grouping import RequestGrouper


def test_callers_are_held_only_under_load_and_not_for_ever():
    async def scenario():
        gone = []
        grouper = RequestGrouper(lambda group: gone.append([number for number, _ in group]))
        futures = [grouper.join(number) for number in range(6)]
        assert gone == [[0], [1], [2, 3]]
        futures[4].cancel()
        while len(gone) < 4:  # Nobody joins the last one, who must go all the same.
            await asyncio.sleep(0.001)
        assert gone[3] == [5]

    asyncio.run(scenario())
