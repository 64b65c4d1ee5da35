"""Gives checked models their version numbers, copies their files to S3, and makes them visible."""

import time
from collections.abc import Awaitable, Callable

from inferq import records
from inferq.catalog import CatalogEntry
from inferq.deployment import Deployment
from inferq.errors import InferqError
from inferq.specs import DEFAULT_SOURCES, ModelSpec, split_ref
from inferq.storage.layout import CLAIM, SPEC
from inferq_models.formats.declared import Prepared


async def commit(
    deployment: Deployment, models: list[Prepared], owner: str, check: Callable[[], Awaitable[None]]
) -> list[str]:
    """Answers each model's NAME:VERSION. `owner` is the job, and `check` raises once it has no right to go on.

    A version is claimed under the catalog's lock, filled without it, and exists from the moment its spec is written.
    Every step can be repeated by a later try of the same job.
    """
    catalog, storage, layout = deployment.catalog, deployment.storage, deployment.layout
    async with catalog.locked():
        await check()
        specs = await _all_numbered(deployment, models, owner)
        if all(spec.job != owner for spec in specs):
            raise _exists(specs[0].ref)
        new = [(spec, model.folder) for spec, model in zip(specs, models, strict=True) if not spec.created]
        for spec, _ in new:
            await storage.put(layout.model(spec.ref) + CLAIM, owner.encode())
    try:
        for spec, folder in new:
            for name in spec.files:
                await check()
                await storage.upload(layout.model(spec.ref) + name, folder / name)
        async with catalog.locked() as step:
            await check()
            await _check_steps(deployment, specs)
            for spec, _ in reversed(new):
                await storage.put(
                    layout.model(spec.ref) + SPEC, spec.but(created=time.time()).model_dump_json().encode()
                )
                await storage.delete(layout.model(spec.ref) + CLAIM)
            for name in {spec.name for spec in specs}:
                await catalog.refresh(step, name)
    except Exception:
        async with catalog.locked():
            for spec, _ in new:
                await _live_claims(deployment, await catalog.entry(spec.name))
        raise
    return [spec.ref for spec in specs]


def _exists(ref: str) -> InferqError:
    return InferqError("conflict", f"{ref} exists already, and versions never change. Choose another with --version.")


async def _check_steps(deployment: Deployment, specs: list[ModelSpec]) -> None:
    for ref in {step.model for spec in specs for step in spec.steps} - {spec.ref for spec in specs}:
        if ref not in (await deployment.catalog.entry(split_ref(ref)[0])).refs:
            raise InferqError("conflict", f"The step {ref} was removed during the upload. Upload the ensemble again.")


async def _all_numbered(deployment: Deployment, models: list[Prepared], owner: str) -> list[ModelSpec]:
    """A step that has only a name is one of `models`, and is pinned to the version that it gets here."""
    names = [model.spec.name for model in models]
    specs: dict[int, ModelSpec] = {}

    async def number(index: int) -> ModelSpec:
        if index not in specs:
            model = models[index]
            steps = [
                step.but(model=(await number(names.index(step.model))).ref) if step.model in names else step
                for step in model.spec.steps
            ]
            pinned = model.but(spec=model.spec.but(steps=tuple(steps)))
            specs[index] = await _numbered(deployment, pinned, owner, len(models) > 1)
        return specs[index]

    return [await number(index) for index in range(len(models))]


async def _numbered(deployment: Deployment, model: Prepared, owner: str, among_others: bool) -> ModelSpec:
    """The model's spec with its version. It is the stored one if there is nothing left to do."""
    spec, entry = model.spec, await deployment.catalog.entry(model.spec.name)
    if entry.is_alias:
        raise InferqError("conflict", f"{spec.name} is an alias. Remove it, or choose another name.")
    existing = await deployment.catalog.specs(entry.refs)
    for other in existing:
        if other.precision != spec.precision:
            raise InferqError(
                "conflict",
                f"{other.ref} is {other.precision}, and all versions of a name share a precision. "
                f"Give this {spec.precision} model another name.",
            )
        same = (other.fingerprint, other.steps) == (spec.fingerprint, spec.steps)
        if other.job == owner and (other.version == model.version or model.version is None):
            return other
        if other.version == model.version:
            # A repository is uploaded whole, with the versions that did not change.
            if same and among_others:
                return other
            raise _exists(other.ref)
        # An ensemble's version folder is empty, so it comes without a number even where nothing has changed.
        if same and among_others and spec.steps and model.version is None and other is existing[-1]:
            return other
    claims = await _live_claims(deployment, entry)
    own = next((version for version, claimant in claims.items() if claimant == owner), None)
    version = model.version or own or max([0, *entry.versions, *entry.removed, *claims]) + 1
    if version in entry.removed:
        raise InferqError("conflict", f"{spec.name}:{version} was removed, and a version number is never used twice.")
    if claims.get(version, owner) != owner:
        raise InferqError("conflict", f"{spec.name}:{version} is being added by another upload.")
    return spec.but(version=version, job=owner, created=0)


async def _live_claims(deployment: Deployment, entry: CatalogEntry) -> dict[int, str]:
    """The claimed versions whose job is still open. What ended jobs left is cleared away."""
    claims = {}
    for version in entry.claimed:
        folder = deployment.layout.model(f"{entry.name}:{version}")
        claimant = (await deployment.storage.get(folder + CLAIM) or b"").decode()
        record = await deployment.jobs.read(claimant)
        if claimant in DEFAULT_SOURCES or (record and not records.is_final(record)):
            claims[version] = claimant
        else:
            await deployment.storage.delete_folder(folder)
    return claims
