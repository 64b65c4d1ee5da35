"""On the caller's side: finds, downloads or converts the files that an upload has to stage."""

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from inferq.errors import InferqError
from inferq.tensors import Array
from inferq_models.formats import archive, hf_files, triton_layout
from inferq_models.formats.files import HUB_CONFIG, list_files, read_json, refuse

_TORCH_SUFFIXES = (".pt", ".pt2", ".pth", ".torchscript", ".ts", ".jit", ".bin")


def localise(
    source: str | Path,
    scratch: Path,
    *,
    trust_pickle: bool = False,
    example_inputs: Mapping[str, Array] | None = None,
) -> dict[str, Path]:
    """The local files to stage, by their names in the upload. Converted models are written under `scratch`."""
    if isinstance(source, str) and source.startswith("hf:"):
        return from_hub(source.removeprefix("hf:"), scratch)
    path = Path(source).expanduser()
    if path.is_dir():
        names = list_files(path)
        if folders := triton_layout.model_folders(names):
            inside = [name for name in names if any(PurePosixPath(name).is_relative_to(each) for each in folders)]
            return {name: path / name for name in inside}
        return _pick(str(path), names, path.joinpath, scratch)
    if not path.is_file():
        raise InferqError(
            "bad_input", f"{path} does not exist. A model's source is a file, a folder, or hf:ORG/REPO for the hub."
        )
    if path.name.lower().endswith(archive.SUFFIXES):
        return {path.name: path}
    if path.suffix.lower() == ".safetensors":
        raise refuse(f"{path} holds only weights. Give its folder, with {HUB_CONFIG} in it.")
    if path.suffix.lower() == ".zip":
        raise refuse(f"{path} is a zip archive. Unpack it and give the folder, or pack it as .tar.gz.")
    if path.suffix.lower() in _TORCH_SUFFIXES:
        _need_export(str(path), "torch", "onnxscript")
        from inferq_models.export.torchfile import convert

        return _everything(convert(path, scratch / "exported", trust_pickle, example_inputs))

    from inferq_models.formats.onnxfile import with_external_data

    files = with_external_data(path)
    return files if path.suffix == ".onnx" else {"model.onnx": files.pop(path.name), **files}


def from_hub(address: str, scratch: Path | None) -> dict[str, Path]:
    """With no `scratch`, nothing is converted."""
    from inferq_models.upload.hub import Repository

    hub = Repository(address)
    try:
        return _pick(hub.label, hub.names(), hub.fetch, scratch, hub.graph)
    except InferqError as error:
        # What seems to be missing from the model may be missing only from an earlier, unfinished download.
        raise hub.outage if hub.outage and error.code == "bad_model" else error from None


def _pick(
    what: str, names: Sequence[str], fetch: Callable[[str], Path], scratch: Path | None, graph: str | None = None
) -> dict[str, Path]:
    files = {name: fetch(name) for name in hf_files.settings_files(names)}
    settings = read_json(files[HUB_CONFIG]) if HUB_CONFIG in files else {}
    if graph is None and hf_files.buildable(names, settings):
        return files | {name: fetch(name) for name in hf_files.checkpoint(names)}

    if graph := graph or hf_files.graph(names, what):
        from inferq_models.formats import onnxfile

        path = fetch(graph)
        for name in onnxfile.external_files(onnxfile.outline(path), graph):
            fetch(str(PurePosixPath(graph).parent / name))
        return files | onnxfile.with_external_data(path)

    is_timm = hf_files.is_timm(settings)
    is_vision = is_timm or (settings and hf_files.preprocessing(files) is not None)
    if scratch is None or not is_vision or not hf_files.checkpoint(names):
        raise hf_files.no_model(names, settings, what)
    _need_export(what, "torch", "onnxscript", "timm" if is_timm else "transformers")
    from inferq_models.export.vision import convert

    files |= {name: fetch(name) for name in hf_files.checkpoint(names)}
    files |= {name: fetch(name) for name in names if name == "model.safetensors.index.json"}
    return _everything(convert(what, files, scratch / "exported"))


def _need_export(what: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise refuse(f"{what} has to be converted with PyTorch. Run `{hf_files.INSTALL_EXPORT}` and try again.")


def _everything(folder: Path) -> dict[str, Path]:
    return {name: folder / name for name in list_files(folder)}
