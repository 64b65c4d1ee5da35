"""`inferq infer`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from inferq.host.home import write_whole
from inferq.locations import is_remote
from inferq_ops.cli import common
from inferq_ops.cli.options import Json, read_tensors

if TYPE_CHECKING:
    from inferq.aio import AsyncClient


def infer(
    model: Annotated[str, typer.Argument(help="A name, NAME:VERSION or an alias.")],
    inputs: Annotated[
        list[str], typer.Argument(help="NAME=FILE.npy for each input, one .npz of them all, or an image's file or URL.")
    ],
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The .npz file for the outputs.")] = None,
    output: Annotated[list[str] | None, typer.Option(help="Compute only this output. May be repeated.")] = None,
    top_k: Annotated[int, typer.Option(min=0, help="Give the highest scores, their indices and labels.")] = 0,
    allow_fetch: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="A private host that this command's own worker may read.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run tensors or an image through a model."""
    from inferq import tensors
    from inferq_ops.cli import connection

    first, rules = inputs[0], [*(allow_fetch or ()), *(each for each in inputs if each.startswith("s3://"))]
    is_url = is_remote(first)
    is_image = not inputs[1:] and (is_url or (os.path.isfile(first) and not first.endswith((".npy", ".npz"))))  # noqa: PTH113
    arrays, image = (None, first if is_url else Path(first)) if is_image else (read_tensors(inputs), None)

    async def call(q: AsyncClient) -> tensors.Tensors:
        await connection.ensure_model(q, model)
        return await common.waited(await q.infer(model, arrays, image=image, outputs=output, top_k=top_k), "Running...")

    results = common.ask(call, workers=True, allow_fetch=rules)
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
