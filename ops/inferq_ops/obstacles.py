"""Finds what keeps a deployment's work from moving."""

from collections import Counter

from inferq.deployment import Deployment
from inferq.display import size
from inferq.jobstore.leases import unserved


async def find(deployment: Deployment) -> list[str]:
    """One sentence for each. An origin that is down is none: other work goes on, and its own ends by itself."""
    queue, workers = await deployment.jobs.counts(), await deployment.leases.workers()
    pools = {pool for pool, count in queue.messages.items() if count and queue.open_jobs}
    pools |= {run.pool for run in await deployment.runs.active()}
    found = [note for pool in sorted(pools) if (note := unserved(pool, workers))]
    notes = Counter(note for cause, note in await deployment.leases.deferred() if cause == "deployment")
    found += [f"Work is set aside. {note}" for note, _ in notes.most_common(3)]
    if queue.redis_limit and queue.redis_bytes > deployment.settings.max_redis_share * queue.redis_limit:
        used = f"{size(queue.redis_bytes)} of {size(queue.redis_limit)}"
        found.append(f"Redis is full ({used}), so it takes no jobs. Run `inferq jobs purge`, or raise its maxmemory.")
    return found
