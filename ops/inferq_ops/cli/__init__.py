"""The `inferq` command. Its modules import what they need only when a command runs, so that it starts quickly."""

import gc
import os
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from inferq.errors import InferqError
from inferq_ops.cli import embed, gateway, infer, jobs, models, runs, search, serve, status


class _Commands(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        found: Any = super().resolve_command(ctx, args)
        _, command, words = found
        while words and words[0] in getattr(command, "commands", ()):
            command, words = command.commands[words[0]], words[1:]
        if command and not hasattr(command, "commands"):
            _refuse_repeats(command, ctx, words)
        return found


def _refuse_repeats(command: Any, parent: Any, words: list[str]) -> None:
    """Of an option that takes one value and is given twice, the parser would silently keep the last."""
    context = command.context_class(command, parent=parent, resilient_parsing=True)
    given = command.make_parser(context).parse_args(list(words))[2]
    for option in command.params:
        if given.count(option) > 1 and not (option.multiple or getattr(option, "is_flag", False)):
            raise typer.BadParameter(f"{' or '.join(option.opts)} is given more than once, and takes one value.")


app = typer.Typer(
    cls=_Commands,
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
    search.search,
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


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"inferq {version('inferq')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Holds the options that come before a command."""


def main() -> None:
    # A shell starts background commands with SIGINT ignored, and SIGTERM is passed on as SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    gc.set_threshold(50_000)  # A run's rows are many small objects, and looking for cycles took a tenth of its time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its other threads spin as NumPy is imported.
    try:
        app()
    except InferqError as error:
        sys.exit(f"inferq: {error}")
    except OSError as error:
        sys.exit(f"inferq: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}.")
    finally:
        # Python's last collections would take a fifth of a short command's time. Without them, torch reports leaks.
        if "torch" not in sys.modules:
            gc.freeze()
