"""`inferq infer`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from inferq.host.home import write_whole
from inferq_ops.cli import common
from inferq_ops.cli.options import Json, read_tensors

if TYPE_CHECKING:
    from inferq.aio import AsyncClient


def infer(
    model: Annotated[str, typer.Argument(help="A name, NAME:VERSION or an alias.")],
    inputs: Annotated[list[str], typer.Argument(help="NAME=FILE.npy for each input, or one .npz of them all.")],
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The .npz file for the outputs.")] = None,
    output: Annotated[list[str] | None, typer.Option(help="Compute only this output. May be repeated.")] = None,
    top_k: Annotated[int, typer.Option(min=0, help="Give the highest scores, their indices and labels.")] = 0,
    as_json: Json = False,
) -> None:
    """Run tensors through a model."""
    from inferq import tensors
    from inferq_ops.cli import connection

    arrays = read_tensors(inputs)

    async def call(q: "AsyncClient") -> tensors.Tensors:
        await connection.ensure_model(q, model)
        return await common.waited(await q.infer(model, arrays, outputs=output, top_k=top_k), "Running...")

    results = common.ask(call, workers=True)
    if out:
        write_whole(out, tensors.to_npz(results))
    described = [{"name": name, "datatype": tensors.datatype_of(a), "shape": a.shape} for name, a in results.items()]
    if as_json:
        values = [{} if out else {"data": tensors.to_json(array)} for array in results.values()]
        return common.print_json([each | value for each, value in zip(described, values, strict=True)])
    for each, array in zip(described, results.values(), strict=True):
        common.out.print(f"{each['name']}: {each['datatype']} {list(array.shape)}" + ("" if out else f"\n{array}"))
    if out:
        common.out.print(f"Wrote {out}.")
