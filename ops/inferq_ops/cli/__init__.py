"""The `inferq` command. Its modules import what they need only when a command runs, so that it starts quickly."""

import signal
import sys

import typer

from inferq.errors import InferqError
from inferq_ops.cli import embed, gateway, infer, jobs, models, runs, serve, status

app = typer.Typer(
    help="A durable queue in front of ONNX Runtime.",
    epilog="Exit status: 0 done, 1 failed, 2 wrong call, 3 done but some items failed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    embed.embed,
    infer.infer,
    serve.up,
    serve.env,
    serve.worker,
    serve.flower,
    gateway.gateway,
    status.status,
    status.doctor,
):
    app.command()(command)
app.add_typer(models.app, name="models")
app.add_typer(jobs.app, name="jobs")
app.add_typer(runs.app, name="runs")


def main() -> None:
    # A shell starts background commands with SIGINT ignored, and SIGTERM is passed on as SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        app()
    except InferqError as error:
        sys.exit(f"inferq: {error}")
    except OSError as error:
        sys.exit(f"inferq: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}.")
