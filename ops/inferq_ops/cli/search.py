"""`inferq search`."""

import functools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from inferq.display import printable, redact
from inferq_ops.cli import common
from inferq_ops.cli.options import Json

if TYPE_CHECKING:
    from inferq.aio import AsyncClient
    from inferq.runs.search import Match


def search(
    out: Annotated[str, typer.Argument(metavar="OUT", help="A run's output: a folder or an s3:// prefix.")],
    query: Annotated[str, typer.Argument(metavar="QUERY", help="A picture's file or URL, or words.")],
    k: Annotated[int, typer.Option("-k", min=1, help="How many rows to give.")] = 10,
    prompt: Annotated[str | None, typer.Option(help="One of the model's prompts, or a text to put first.")] = None,
    allow_fetch: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="A private host that this command's own worker may read.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find the rows of a run that are nearest to a picture or to words."""

    async def call(q: AsyncClient) -> list[Match]:
        from inferq.locations import has_image_name, is_url
        from inferq.runs import search
        from inferq.runs.output.folder import locate, open_folder
        from inferq_ops.cli.connection import ensure_model

        is_file = os.path.isfile(query) or (has_image_name(query) and not is_url(query))  # noqa: PTH113
        home = open_folder(locate(out), lambda: q.deployment.storage)
        return await search.search(
            q, home, Path(query) if is_file else query, k, prompt, functools.partial(ensure_model, q)
        )

    rules = [*(allow_fetch or ()), *([query] if query.startswith("s3://") else [])]
    found = common.ask(call, workers=True, allow_fetch=rules)
    if as_json:
        return print(json.dumps([vars(each) for each in found], indent=2, default=str))
    rows = [
        (f"{each.cosine:.3f}", each.key != each.source and each.key, each.title, _shown(each.source)) for each in found
    ]
    filled = [at for at in range(4) if any(row[at] for row in rows)]
    headings = ("COSINE", "KEY", "TITLE", "SOURCE")
    return common.print_table([headings[at] for at in filled], ([row[at] or "" for at in filled] for row in rows))


def _shown(source: str) -> str:
    return redact(source) if "://" in source[:8] else printable(source, 120)
