"""Options that several commands take."""

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from inferq.errors import InferqError

if TYPE_CHECKING:
    from inferq.tensors import Tensors

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def read_tensors(named: list[str]) -> Tensors:
    """Reads arguments of the forms NAME=FILE.npy and FILE.npz."""

    import numpy as np

    tensors: Tensors = {}
    for argument in named:
        name, _, path = ("", "", argument) if Path(argument).is_file() else argument.partition("=")
        if not path:
            raise typer.BadParameter(f"{argument} is neither NAME=FILE.npy nor a file that exists.")
        try:
            loaded = np.load(path, allow_pickle=False)
            if isinstance(loaded, np.ndarray) != bool(name):
                raise typer.BadParameter(f"Give an .npy file as NAME={path}, and an .npz file without a name.")
            found = {name: loaded} if name else dict(loaded)
        except ValueError, EOFError, zipfile.BadZipFile:
            raise InferqError(
                "bad_input",
                f"{path} is not a whole .npy or .npz file of numbers or text. Pickled objects are not read.",
            ) from None
        if twice := tensors.keys() & found.keys():
            raise typer.BadParameter(f"The input {twice.pop()} is given twice.")
        tensors |= found
    return tensors
