"""The commands that run in the foreground until they are stopped, and `inferq env`."""

from typing import Annotated

import typer

from inferq_ops.cli.options import Json

AllowFetch = Annotated[
    list[str] | None, typer.Option(help="A host, CIDR range, or s3:// or file:// prefix that workers may read.")
]


def up(
    workers: Annotated[
        int | None, typer.Option(min=0, help="Worker processes. By default, as the machine needs.")
    ] = None,
    allow_fetch: AllowFetch = None,
) -> None:
    """Run Redis, MinIO and workers here, until Ctrl-C."""
    from inferq_ops import foreground

    foreground.up(foreground.settings_with(allow_fetch), workers)


def worker(
    workers: Annotated[int | None, typer.Option(min=1, help="Processes. By default, as the machine needs.")] = None,
    pool: Annotated[list[str] | None, typer.Option(help="Serve this pool of models. May be repeated.")] = None,
    allow_fetch: AllowFetch = None,
) -> None:
    """Add workers to the running stack, or to the deployment that INFERQ_REDIS_URL names."""
    from inferq_ops import foreground

    foreground.work(foreground.settings_with(allow_fetch).located(), workers, pool)


def env(as_json: Json = False) -> None:
    """Print the variables of the stack that `inferq up` runs. Use them with: eval "$(inferq env)"."""
    import json
    import shlex

    from inferq.errors import InferqError
    from inferq.home import up_notice
    from inferq.settings import Settings

    notice = up_notice(Settings.load().home)
    if (variables := notice.read()) is None:
        state = "is not ready yet" if notice.is_held() else "is not running. Start it with `inferq up`"
        raise InferqError("unavailable", f"The stack in {notice.home} {state}.")
    lines = (f"export {name}={shlex.quote(value)}" for name, value in variables.items())
    print(json.dumps(variables, indent=2) if as_json else "\n".join(lines))
