"""Recognises what was uploaded, and makes a candidate of each model in it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from inferq.errors import InferqError
from inferq.specs import TOWER
from inferq.storage.layout import CONFIG
from inferq.uploads import PREPROCESS_FILE
from inferq_models import builders
from inferq_models.formats import archive, hf_files, hf_processor, hf_text, onnxfile, triton_config, triton_layout
from inferq_models.formats.declared import ENTRY, Candidate, Declared, Parameters
from inferq_models.formats.files import HUB_CONFIG, inside, list_files, read_json, refuse
from inferq_models.text.tokens import IDS, INPUTS, TOKENIZER
from inferq_models.upload import pipeline_candidate

Processor = Mapping[str, Any] | None


def candidates(name: str, source: Path, preprocess: Processor, scratch: Path, max_bytes: int) -> list[Candidate]:
    """The model called `name` comes first. `preprocess` takes the place of the source's own preprocessor config."""
    names = list_files(source)
    if len(names) == 1 and names[0].lower().endswith(archive.SUFFIXES):
        archive.unpack(source / names[0], scratch / "unpacked", max_bytes)
        source = scratch / "unpacked"
        names = list_files(source)
    if folders := triton_layout.model_folders(names):
        return _from_repository(name, [source / each for each in folders], preprocess)
    while len(tops := {each.partition("/")[0] for each in names}) == 1 and (source / min(tops)).is_dir():
        source /= min(tops)
        names = list_files(source)

    settings = read_json(source / HUB_CONFIG) if HUB_CONFIG in names else {}
    if preprocess is None:
        preprocess = hf_files.preprocessing({each: source / each for each in names})
    if preprocess is not None:
        preprocess = hf_processor.with_class(preprocess, settings.get("model_type"))
    if hf_files.buildable(names, settings):
        return builders.build(name, source, settings, preprocess, scratch)
    graph = hf_files.graph(names, "The upload")
    if graph is None:
        raise hf_files.no_model(names, settings, "The upload")
    parameters = Parameters(embedding_output=settings.get(hf_files.EMBEDDING_KEY))
    candidate = Candidate(
        name, source / graph, Declared(labels=hf_files.labels(settings), parameters=parameters), preprocess
    )
    takes_text = preprocess is None and hf_text.has_tokenizer(source)
    return [_with_text(candidate, source, settings, scratch) if takes_text else candidate]


def _with_text(candidate: Candidate, source: Path, settings: Mapping[str, Any], scratch: Path) -> Candidate:
    """A graph that is not a sentence-transformers model takes text only if its inputs happen to suit."""
    head, graph = hf_text.head(source), onnxfile.outline(candidate.graph).graph
    needed = {each.name for each in graph.input} - {each.name for each in graph.initializer}
    if head is None and not (IDS in needed and needed <= {*INPUTS}):
        return candidate
    try:
        text, tokenizer = hf_text.text_input(source, settings), hf_text.write_tokenizer(source, scratch / TOKENIZER)
        axes = [axis for each in graph.input if each.name == IDS for axis in each.type.tensor_type.shape.dim]
        if axes and axes[-1].dim_value > 0:
            text = text.but(max_tokens=axes[-1].dim_value, pad_id=hf_text.pad_id(source, tokenizer))
    except InferqError:
        if head:
            raise
        return candidate
    declared = candidate.declared.but(parameters=candidate.declared.parameters.but(text=text))
    return replace(candidate, declared=declared, tokenizer=tokenizer, head=head)


def _from_repository(name: str, folders: list[Path], preprocess: Processor) -> list[Candidate]:
    if len(folders) == 1:
        return _from_model_folder(name, folders[0], preprocess)
    names = [each.name for each in folders]
    if len(set(names)) < len(names):
        raise refuse(f"The upload holds several models of one name: {', '.join(names)}. Add one repository at a time.")
    if preprocess is not None and name not in names:
        raise refuse(f"--preprocess is for one model, and {name} is none of the repository's: {', '.join(names)}.")
    found = []
    for folder in sorted(folders, key=lambda each: each.name != name):
        try:
            each = _from_model_folder(folder.name, folder, preprocess if folder.name == name else None)
        except InferqError as error:
            raise InferqError(error.code, f"{folder.name}: {error.message}") from None
        found += [replace(candidate, companion=name in names and folder.name != name) for candidate in each]
    return found


def _from_model_folder(name: str, folder: Path, preprocess: Processor) -> list[Candidate]:
    """The highest version comes first."""
    message = triton_config.read(folder / CONFIG)
    if (platform := triton_config.platform(message)) not in ("onnx", "python", "ensemble"):
        raise refuse(f"{CONFIG} is for the {platform} backend, which inferq does not run. Export the model to ONNX.")
    present = triton_layout.versions(folder)
    chosen: list[int | None] = [*reversed(triton_config.served_versions(message, present))] if present else [None]
    found = []
    for version in chosen:
        home = folder / str(version or "")
        if platform != "onnx" or pipeline_candidate.is_python(message, home):
            found.append(pipeline_candidate.read(name, folder, version, message, preprocess))
            continue
        own = next((each / PREPROCESS_FILE for each in (home, folder) if (each / PREPROCESS_FILE).is_file()), None)
        settings = read_json(own) if own and preprocess is None else preprocess
        graph = _graph(home, message.default_model_filename, f"Version {version}" if version else "The folder")
        declared = triton_config.declare(message, (home, folder))
        tokenizer = home / TOKENIZER if declared.parameters.text else None
        if tokenizer and not tokenizer.is_file():
            raise refuse(f"{CONFIG} is for a model that takes text, and there is no {TOKENIZER} beside its graph.")
        tower = _from_model_folder(name, home / TOWER, None)[0] if (home / TOWER / CONFIG).is_file() else None
        found.append(Candidate(name, graph, declared, settings, version, tokenizer=tokenizer, tower=tower))
    return found


def _graph(home: Path, named: str, what: str) -> Path:
    names = list_files(home)
    path = home / (inside(named, CONFIG) if named else hf_files.graph(names, what) or ENTRY)
    # Triton lets a folder stand in for the file, to hold a graph together with its external data.
    path = path / ENTRY if path.is_dir() else path
    if not path.is_file():
        raise refuse(
            f"{what} has no {named or ENTRY}; it holds {', '.join(names[:8]) or 'nothing'}. "
            f"The layout is NAME/{CONFIG} and NAME/1/{ENTRY}."
        )
    return path
