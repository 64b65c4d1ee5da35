"""Embeddings under the caller's own keys."""

import asyncio

import numpy as np
from numpy.typing import ArrayLike

from inferq import keyed, tensors
from inferq.deployment import Connect
from inferq.display import printable
from inferq.errors import InferqError
from inferq.specs import ModelSpec, split_ref
from inferq.storage.layout import file_name
from inferq.submission import erasure
from inferq.tensors import Array


class AsyncEmbeddings:
    """`model` is a name, NAME:VERSION or an alias. Each version has keys of its own."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect

    async def _locate(self, model: str, key: str, output: str | None) -> tuple[ModelSpec, str]:
        deployment = self._connect()
        spec = await deployment.model(model)
        return spec, deployment.layout.by_key(spec.ref, file_name(key), spec.other_output(output))

    async def get(self, model: str, key: str, *, output: str | None = None) -> Array:
        """The stored array. If there is none, `unknown_key` names the versions that do hold the key."""
        deployment = self._connect()
        spec, uri = await self._locate(model, key, output)
        if (array := await keyed.read(deployment, uri)) is not None:
            return array
        refs = (await deployment.catalog.entry(spec.name)).refs
        uris = [deployment.layout.by_key(ref, file_name(key), spec.other_output(output)) for ref in refs]
        found = await asyncio.gather(*(keyed.read(deployment, each) for each in uris))
        holders = ", ".join(ref for ref, stored in zip(refs, found, strict=True) if stored is not None)
        hint = f" It is held by {holders}." if holders else ""
        raise InferqError("unknown_key", f"{spec.ref} has no embedding under the key '{printable(key, 200)}'.{hint}")

    async def put(self, model: str, key: str, array: ArrayLike, *, output: str | None = None) -> str:
        """Stores an array of the model's shape as float32, in place of what was there. Answers its URI."""
        deployment = self._connect()
        spec, uri = await self._locate(model, key, output)
        try:
            with np.errstate(over="ignore"):
                vector = np.asarray(array).astype(np.float32, casting="same_kind", order="C")
        except TypeError, ValueError:
            raise InferqError("bad_input", "An embedding is an array of real numbers.") from None
        if not tensors.fits(vector.shape, shape := spec.embedding_shape(output)):
            expected, given = tensors.show_shape(shape), tensors.show_shape(vector.shape)
            raise InferqError("bad_input", f"Embeddings of {spec.ref} have the shape {expected}; given: {given}.")
        if not np.isfinite(vector).all():
            raise InferqError("bad_input", "The embedding has values that are NaN, or too large for float32.")
        await keyed.write(deployment, uri, tensors.to_npy(vector), await deployment.jobs.stamp())
        return uri

    async def delete(self, model: str, key: str, *, output: str | None = None, purge: bool = False) -> bool:
        """Answers whether there was anything to delete. Earlier jobs for the key leave it deleted.

        `purge` removes the key from every version and output of the model, with its copies by hash and its jobs.
        """
        deployment = self._connect()
        if purge:  # A model that has been removed leaves its embeddings.
            spec = await deployment.catalog.find(model)
            if not spec and not await deployment.storage.children(deployment.layout.versions(split_ref(model)[0])):
                await deployment.model(model)
            return await erasure.purge(deployment, spec.name if spec else split_ref(model)[0], key)
        _, uri = await self._locate(model, key, output)
        try:
            existed = await keyed.read(deployment, uri) is not None
        except ValueError, EOFError:  # A damaged object can be deleted too.
            existed = True
        await keyed.write(deployment, uri, None, await deployment.jobs.stamp())
        return existed
