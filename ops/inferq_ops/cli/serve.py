"""The commands that run in the foreground until they are stopped, and `inferq env`."""

import contextlib
import json
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from inferq.errors import InferqError
from inferq.host.home import up_notice
from inferq_ops.cli.options import Json

if TYPE_CHECKING:
    from inferq_worker.host.assignments import Choice

AllowFetch = Annotated[
    list[str] | None,
    typer.Option(metavar="RULE", help="A host, CIDR range, or s3:// or file:// prefix that workers may read."),
]
Gpus = Annotated[str | None, typer.Option(help="The GPUs to use, as in 0,1, or all. By default, all that are found.")]
Cpu = Annotated[bool, typer.Option("--cpu", help="Use no GPU.")]
TensorRt = Annotated[bool, typer.Option("--tensorrt", help="Run models through TensorRT.")]
_COUNT = "Worker processes in all. By default, as many as the cores and GPUs call for."


def _choice(gpus: str | None, cpu: bool, tensorrt: bool) -> Choice:
    from inferq_worker.host.assignments import Choice

    if cpu and (gpus or tensorrt):
        raise typer.BadParameter("--cpu goes with neither --gpus nor --tensorrt.")
    return Choice(gpus, cpu, tensorrt)


def up(
    workers: Annotated[int | None, typer.Option(min=0, help=_COUNT)] = None,
    gpus: Gpus = None,
    cpu: Cpu = False,
    tensorrt: TensorRt = False,
    allow_fetch: AllowFetch = None,
    no_token: Annotated[bool, typer.Option("--no-token", help="Let the gateway answer without a token.")] = False,
) -> None:
    """Run Redis, MinIO, workers, the gateway and Flower here, until Ctrl-C."""
    from inferq_ops import foreground

    foreground.up(foreground.settings_with(allow_fetch), workers, _choice(gpus, cpu, tensorrt), token=not no_token)


def worker(
    workers: Annotated[int | None, typer.Option(min=1, help=_COUNT)] = None,
    gpus: Gpus = None,
    cpu: Cpu = False,
    tensorrt: TensorRt = False,
    pool: Annotated[list[str] | None, typer.Option(help="Serve this pool of models. May be repeated.")] = None,
    allow_fetch: AllowFetch = None,
) -> None:
    """Add workers to the running stack, or to the deployment that INFERQ_REDIS_URL names."""
    from inferq_ops import foreground

    foreground.work(foreground.settings_with(allow_fetch), workers, _choice(gpus, cpu, tensorrt), pool)


def flower(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5555,
    writable: Annotated[bool, typer.Option("--writable", help="Let it cancel jobs and restart workers.")] = False,
) -> None:
    """Run Flower. Sign in as inferq, with INFERQ_FLOWER_PASSWORD."""

    from inferq.settings import Settings
    from inferq_ops import flower_server

    settings = Settings.load()
    if not settings.redis_url:
        password = settings.flower_password or (up_notice(settings.home).read() or {}).get("INFERQ_FLOWER_PASSWORD")
        settings = settings.located().model_copy(update={"flower_password": password})
    with contextlib.suppress(KeyboardInterrupt):
        flower_server.serve(settings, host, port, read_only=not writable)


def env(as_json: Json = False) -> None:
    """Print the variables of the stack that `inferq up` runs. Use them with: eval "$(inferq env)"."""

    from inferq.settings import Settings

    notice = up_notice(Settings.load().home)
    if (variables := notice.read()) is None:
        state = "is not ready yet" if notice.is_held() else "is not running. Start it with `inferq up`"
        raise InferqError("unavailable", f"The stack in {notice.home} {state}.")
    lines = (f"export {name}={shlex.quote(value)}" for name, value in variables.items())
    print(json.dumps(variables, indent=2) if as_json else "\n".join(lines))
