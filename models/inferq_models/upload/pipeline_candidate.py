"""A Python model or an ensemble on its way in, and the order in which an upload's models are checked."""

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from inferq.specs import BESIDE, check_name
from inferq.storage.layout import CLAIM, CONFIG, SPEC, TOMBSTONE
from inferq_models.formats import triton_config, triton_layout
from inferq_models.formats.declared import ENTRY, Candidate
from inferq_models.formats.files import inside, list_files, refuse

CODE = "model.py"


@dataclass(frozen=True, kw_only=True)
class PipelineCandidate(Candidate):
    """Its `graph` is the version's folder. `declared` stays empty until the model's code has completed `message`."""

    platform: Literal["python", "ensemble"]
    message: Any
    files: Mapping[str, Path]
    """By the names under which they are stored."""
    entry: str = ""

    @property
    def step_refs(self) -> list[str]:
        return [
            check_name(each.model_name) + (f":{each.model_version}" if each.model_version > 0 else "")
            for each in self.message.ensemble_scheduling.step
        ]


def is_python(message: Any, home: Path) -> bool:
    """As in Triton, a config that names no backend leaves the choice to the files."""
    if message.backend or message.platform:
        return "python" in (message.backend, message.platform)
    named = message.default_model_filename
    return bool(named.endswith(".py")) if named else (home / CODE).is_file() and not (home / ENTRY).exists()


def read(name: str, folder: Path, version: int | None, message: Any, processor: Mapping[str, Any] | None) -> Candidate:
    home = folder / str(version or "")
    versions = tuple(f"{each}/" for each in triton_layout.versions(folder))
    beside = [each for each in list_files(folder) if each != CONFIG and not each.startswith(versions)]
    files = {(BESIDE if version else "") + each: folder / each for each in beside}
    for each in list_files(home) if version else ():
        if each in (CONFIG, SPEC, TOMBSTONE, CLAIM) or each.startswith(BESIDE):
            raise refuse(f"Version {version} holds {each}, a name that inferq needs. Rename the file.")
        files[each] = home / each
    common = {"message": message, "files": files, "processor": processor, "version": version}
    if triton_config.platform(message) == "ensemble":
        if not message.ensemble_scheduling.step:
            raise refuse(f"{CONFIG} is for an ensemble, and has no steps. List them under ensemble_scheduling.")
        return PipelineCandidate(name, home, platform="ensemble", **common)
    entry = inside(message.default_model_filename or CODE, CONFIG)
    if entry not in files:
        raise refuse(f"The Python model has no {entry}. The layout is NAME/{CONFIG} and NAME/1/{entry}.")
    if "EXECUTION_ENV_PATH" in message.parameters:
        raise refuse(
            f"{CONFIG} sets EXECUTION_ENV_PATH, which is not supported. "
            "Remove it, and install the model's libraries in the workers' environment."
        )
    return PipelineCandidate(name, home, platform="python", entry=entry, **common)


def find(candidates: Sequence[Candidate], ref: str) -> int | None:
    """Which of an upload's models `ref` means. Of one name's versions, the highest comes first."""
    return next((i for i, each in enumerate(candidates) if ref in (each.name, f"{each.name}:{each.version}")), None)


def in_order(candidates: Sequence[Candidate]) -> list[int]:
    """Graphs first, so that a Python model's trial can call them, and every ensemble after its steps."""
    graphs = [index for index, each in enumerate(candidates) if not isinstance(each, PipelineCandidate)]
    after = {
        index: [step for ref in each.step_refs if (step := find(candidates, ref)) is not None]
        for index, each in enumerate(candidates)
        if isinstance(each, PipelineCandidate)
    }
    try:
        return [*graphs, *(index for index in graphlib.TopologicalSorter(after).static_order() if index in after)]
    except graphlib.CycleError as error:
        names = " -> ".join(candidates[index].name for index in error.args[1])
        raise refuse(f"Ensembles are each other's steps, in a cycle: {names}. Remove one of those steps.") from None
