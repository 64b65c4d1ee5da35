"""Which models, versions and aliases exist. S3 holds the truth; Redis caches it and provides the lock."""

import asyncio
import contextlib
import difflib
import functools
import json
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from inferq import specs
from inferq.concurrency.coalescer import Coalescer
from inferq.errors import InferqError, Unavailable
from inferq.jobstore import keys
from inferq.jobstore.connection import RedisConnection
from inferq.specs import ModelSpec
from inferq.storage.layout import ALIAS, CLAIM, SPEC, TOMBSTONE, Layout
from inferq.storage.s3 import Storage

_LOCK_SECONDS = 10

Step = Callable[..., Awaitable[Any]]


@dataclass
class CatalogEntry:
    """What S3 holds under one name."""

    name: str
    versions: list[int]
    removed: list[int]
    claimed: list[int]
    is_alias: bool = False

    @property
    def refs(self) -> list[str]:
        return [f"{self.name}:{version}" for version in self.versions]


@functools.lru_cache(maxsize=512)
def _parse(raw: bytes) -> ModelSpec:
    fields = json.loads(raw)
    specs.check_format(fields.get("format"), f"Model {fields.get('name')}", specs.FORMAT)
    return ModelSpec.model_validate(fields)


class Catalog:
    def __init__(self, redis: RedisConnection, storage: Storage, layout: Layout) -> None:
        self._redis = redis
        self._storage = storage
        self._layout = layout
        self._texts: dict[str, str] = {}
        self.recent: dict[str, ModelSpec] = {}
        """What each name meant when it was last looked up."""
        self._cached = Coalescer(self._read_cache)

    async def _read_cache(self, refs: list[str]) -> list[bytes | None]:
        distinct = list(set(refs))
        found = dict(zip(distinct, await self._redis.do("HMGET", keys.CATALOG, *distinct), strict=True))
        return [found[ref] for ref in refs]

    async def find(self, ref: str) -> ModelSpec | None:
        """The version that NAME, NAME:VERSION or an alias means now."""
        if spec := await self._find(ref):
            self.recent[ref] = spec
        else:
            self.recent.pop(ref, None)
        return spec

    async def _find(self, ref: str) -> ModelSpec | None:
        name, version = specs.split_ref(ref)
        raw = await self._cached(ref)
        if raw is None:
            entry = await self.entry(name)
            if not (version in entry.versions if version else entry.versions or entry.is_alias):
                return None
            async with self.locked() as step:
                raw = (await self.refresh(step, name)).get(ref)
        if raw is None:
            return None
        return await self.find(raw[1:].decode()) if raw.startswith(b"@") else _parse(raw)

    async def find_stored(self, ref: str) -> ModelSpec | None:
        """Like `find`, but checked against S3, since Redis can outlive the bucket that it cached."""
        spec = await self.find(ref)
        if spec is None or ((raw := await self._stored_spec(spec.ref)) and _parse(raw) == spec):
            return spec
        async with self.locked() as step:
            await self.refresh(step, spec.name)
        return await self.find(ref)

    async def resolve(self, ref: str) -> ModelSpec:
        if spec := await self.find(ref):
            return spec
        raise await self.unknown(ref)

    async def unknown(self, ref: str) -> InferqError:
        name, _ = specs.split_ref(ref)
        if versions := (await self.entry(name)).versions:
            hint = f"Its versions are {', '.join(map(str, versions))}."
        elif near := difflib.get_close_matches(name, set(await self._storage.children(self._layout.models)) - {name}):
            hint = f"Did you mean {' or '.join(near)}?"
        else:
            hint = f"Add it with `inferq models add {name} SOURCE`."
        return InferqError("unknown_model", f"There is no model {ref}. {hint}")

    async def labels(self, spec: ModelSpec, output: str) -> list[str]:
        """An ensemble's output that has none of its own has those of its step."""
        if file := next((each.labels for each in spec.outputs if each.name == output), None):
            return (await self.text(spec, file)).removesuffix("\n").split("\n")
        for ref, name in spec.makers(output):
            return await self.labels(await self.resolve(ref), name)
        return []

    async def text(self, spec: ModelSpec, name: str) -> str:
        """One of a version's small files, which never change."""
        uri = self._layout.model(spec.ref) + name
        if uri not in self._texts:
            if (data := await self._storage.get(uri)) is None:
                raise InferqError("unknown_model", f"{spec.ref} has just been removed.")
            self._texts[uri] = data.decode("utf-8-sig", errors="replace")
        return self._texts[uri]

    async def entry(self, name: str) -> CatalogEntry:
        return (await self._entries(self._layout.model(name))).get(name) or CatalogEntry(name, [], [], [])

    async def _entries(self, prefix: str) -> dict[str, CatalogEntry]:
        entries: dict[str, CatalogEntry] = {}
        async for stored in self._storage.objects(prefix):
            name, *rest = stored.uri.removeprefix(self._layout.models).split("/")
            entry = entries.setdefault(name, CatalogEntry(name, [], [], []))
            lists = {SPEC: entry.versions, TOMBSTONE: entry.removed, CLAIM: entry.claimed}
            if rest == [ALIAS]:
                entry.is_alias = True
            elif len(rest) == 2 and rest[0].isdecimal() and rest[1] in lists:
                lists[rest[1]].append(int(rest[0]))
        for entry in entries.values():
            entry.claimed = sorted({*entry.claimed} - {*entry.versions, *entry.removed})
            entry.versions = sorted({*entry.versions} - {*entry.removed})
        return entries

    async def contents(self) -> tuple[list[ModelSpec], dict[str, str]]:
        """Every version of every model, and each alias with its target."""
        entries = (await self._entries(self._layout.models)).values()
        names = [entry.name for entry in entries if entry.is_alias]
        targets = await asyncio.gather(*map(self._target, names))
        aliases = {name: target.decode() for name, target in zip(names, targets, strict=True) if target}
        return await self.specs([ref for entry in entries for ref in entry.refs]), aliases

    async def specs(self, refs: Sequence[str]) -> list[ModelSpec]:
        return [_parse(raw) for raw in await asyncio.gather(*map(self._spec, refs)) if raw]

    async def _spec(self, ref: str) -> bytes | None:
        return await self._cached(ref) or await self._stored_spec(ref)

    async def _stored_spec(self, ref: str) -> bytes | None:
        return await self._storage.get(self._layout.model(ref) + SPEC)

    async def _target(self, alias: str) -> bytes | None:
        return await self._storage.get(self._layout.model(alias) + ALIAS)

    @contextlib.asynccontextmanager
    async def locked(self) -> AsyncIterator[Step]:
        """Holds the lock on all models, and gives the function that runs the steps of lua/catalog.lua."""
        run = functools.partial(self._redis.run, "catalog", token=uuid.uuid4().hex, seconds=_LOCK_SECONDS)

        async def step(action: str, /, **values: Any) -> Any:
            if not (answer := await run(step=action, **values)):
                raise Unavailable("The lock on the models was lost. Try again.")
            return answer

        async def renew() -> None:
            with contextlib.suppress(InferqError):
                while await run(step="renew"):
                    await asyncio.sleep(_LOCK_SECONDS / 4)

        while not await run(step="lock"):
            await asyncio.sleep(0.02)
        renewing = asyncio.create_task(renew())
        try:
            yield step
        finally:
            renewing.cancel()
            with contextlib.suppress(InferqError):
                await run(step="unlock")

    async def refresh(self, step: Step, name: str) -> dict[str, bytes]:
        """Makes the cache say of one name what S3 does."""
        entry = await self.entry(name)
        found = await asyncio.gather(*map(self._stored_spec, entry.refs))
        entries = {ref: raw for ref, raw in zip(entry.refs, found, strict=True) if raw}
        if entries:
            entries[name] = list(entries.values())[-1]
        elif entry.is_alias and (target := await self._target(name)):
            entries[name] = b"@" + target
        drop = [name, *(f"{name}:{version}" for version in entry.removed)]
        await step("cache", name=name, drop=drop, entries=entries)
        return entries

    async def alias(self, name: str, target: str) -> None:
        specs.check_name(name)
        spec = await self.resolve(target)
        # An alias of a plain name follows its newest version. An alias of an alias keeps what that means now.
        target = target if target == spec.name else spec.ref
        async with self.locked() as step:
            entry = await self.entry(name)
            if entry.versions or entry.claimed:
                raise InferqError("conflict", f"{name} is a model, so it cannot be an alias. Choose another name.")
            if spec.version not in (await self.entry(spec.name)).versions:
                raise await self.unknown(target)
            await self._storage.put(self._layout.model(name) + ALIAS, target.encode())
            await self.refresh(step, name)

    async def remove(self, ref: str) -> None:
        """Removes an alias, one version, or all versions of a name."""
        name, version = specs.split_ref(ref)
        async with self.locked() as step:
            entry = await self.entry(name)
            doomed = [each for each in entry.refs if version is None or each == ref]
            try:
                if entry.is_alias and version is None:
                    await self._storage.delete(self._layout.model(name) + ALIAS)
                elif not doomed:
                    raise await self.unknown(ref)
                await self._check_unused(step, entry, doomed)
                for each in doomed:
                    await self._storage.put(self._layout.model(each) + TOMBSTONE, b"")
            finally:
                await self.refresh(step, name)
        for each in doomed:
            async for stored in self._storage.objects(self._layout.model(each)):
                if stored.uri != self._layout.model(each) + TOMBSTONE:
                    await self._storage.delete(stored.uri)

    async def _check_unused(self, step: Step, entry: CatalogEntry, doomed: list[str]) -> None:
        if not doomed:
            return
        models, aliases = await self.contents()
        lost = {*doomed, entry.name} if doomed == entry.refs else set(doomed)
        users = [f"the alias {alias}" for alias, target in aliases.items() if target in lost]
        users += [f"the ensemble {spec.ref}" for spec in models if lost & {each.model for each in spec.steps}]
        for ref in doomed if not users else ():
            jobs, runs = await step("retire", ref=ref, name=entry.name)
            users += [f"{count} unfinished {what}" for count, what in ((jobs, "job(s)"), (runs, "run(s)")) if count]
        if users:
            raise InferqError("conflict", f"{', '.join(doomed)} is still needed by {' and '.join(users)}.")
