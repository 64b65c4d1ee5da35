"""The `upload` job: a model's staged files become a version."""

import functools
from typing import Any

from inferq.errors import InferqError
from inferq.messages import UploadRequest
from inferq_worker.context import Context
from inferq_worker.work.blame import may_wait
from inferq_worker.work.item import Item


async def run(context: Context, item: Item) -> list[dict[str, Any]]:
    request: UploadRequest = item.delivery.request(item.id)
    staging, check = context.layout.staging(item.id), functools.partial(item.delivery.check, item.id)
    item.park()
    try:
        refs = await context.uploader.add(request, item.id, check)
    except InferqError as error:
        if may_wait(item.delivery, error):
            raise
        # An earlier try may have committed, and removed the staged files, just before its worker was lost.
        refs = [spec.ref for spec in (await context.catalog.contents())[0] if spec.job == item.id]
        if not refs:
            await check()
            await context.storage.delete_folder(staging)
            raise
        refs.sort(key=lambda ref: not ref.startswith(f"{request.name}:"))
    await context.storage.delete_folder(staging)
    name, _, version = refs[0].partition(":")
    return [{"name": name, "version": int(version), "models": refs}]
