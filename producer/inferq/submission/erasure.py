"""Removes all that one of the caller's keys has left behind, in every version of a model."""

import asyncio
import re

from inferq import keyed
from inferq.deployment import Deployment
from inferq.jobstore.jobs import key_digest
from inferq.records import Record
from inferq.storage.conditional import NO_ORIGINS
from inferq.storage.layout import file_name
from inferq.storage.s3 import Stored

_HASH = re.compile(r"\b[0-9a-f]{64}\b")


async def purge(deployment: Deployment, model: str, key: str) -> bool:
    """Answers whether there was anything. The keys go last, so a purge that is cut short can be repeated."""
    name, storage = file_name(key), deployment.storage
    folders = await _folders(deployment, model)
    uris = [f"{folder}key/{name}.npy" for folder in folders]
    jobs = await deployment.jobs.of_key(key_digest(model, deployment.app, name))
    await deployment.jobs.cancel(list(jobs))
    hashes, found = set(), await asyncio.gather(*map(storage.head, uris))
    for folder, stored in zip(folders, found, strict=True):
        origins = (stored.origins or await _same_bytes(deployment, folder, stored)) if stored else ""
        hashes.update(_HASH.findall(origins))
        jobs.update(job for each in origins.split() if (job := each.partition("/")[2]))
    records = [Record(raw) for raw in await deployment.jobs.read_many(list(jobs)) if raw]
    hashes.update(each.result().get("copy", "")[-68:-4] for each in records if each.state == "succeeded")
    copies = [f"{folder}sha256/{each}.npy" for folder in folders for each in hashes if each]
    await asyncio.gather(*map(storage.delete, copies), *map(deployment.jobs.forget, jobs))
    stamp = await deployment.jobs.stamp()
    await asyncio.gather(*(keyed.write(deployment, uri, None, stamp) for uri in uris))
    return bool(records) or any(each and each.origins != NO_ORIGINS for each in found)


async def _folders(deployment: Deployment, model: str) -> list[str]:
    """One for each output of each version, removed versions included."""
    storage, layout = deployment.storage, deployment.layout
    refs = {f"{model}:{each}" for each in await storage.children(layout.versions(model))}
    folders = [layout.embeddings(ref) for ref in sorted(refs.union((await deployment.catalog.entry(model)).refs))]
    inner = await asyncio.gather(*map(storage.children, folders))
    outputs = (f"{folder}{each}/" for folder, names in zip(folders, inner, strict=True) for each in names)
    return [*folders, *(each for each in outputs if each.rsplit("/", 2)[1].startswith("output-"))]


async def _same_bytes(deployment: Deployment, folder: str, stored: Stored) -> str:
    """A key from the first release does not name its copy, which takes a listing to find."""
    copies = deployment.storage.objects(f"{folder}sha256/")
    return " ".join([each.uri[-68:-4] async for each in copies if each.etag == stored.etag])
