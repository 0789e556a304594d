"""The `unghost` command: argument parsing and printing.

Commands import the library inside their bodies, so that `--help` does not wait for torch.
"""

import atexit
import gc
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import unghost
from unghost.cli import (
    audit,
    chat,
    compare,
    concepts,
    decompose,
    dictionary,
    evaluate,
    explain,
    export,
    leakage,
    report,
    run,
    segment,
    study,
)
from unghost.cli.app import serve
from unghost.cli.doctor import doctor
from unghost.cli.options import with_ray_address
from unghost.cli.printing import note

USER_ERROR = 2

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(explain.demo)
app.command()(explain.explain)
app.command()(segment.segment)
app.command()(compare.compare)
app.command()(decompose.decompose)
app.command()(chat.chat)
app.command()(run.run)
app.command()(audit.audit)
app.command()(report.report)
app.command()(export.export)
app.command()(evaluate.evaluate)
app.command()(evaluate.tune)
app.command()(leakage.leakage)
app.command()(dictionary.dictionary)
app.command("app")(serve)
app.command()(doctor)
app.add_typer(concepts.app, name="concepts")
app.add_typer(study.app, name="study")


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Heatmaps for vision-language models that stay dark when the thing is not there."""
    if version:
        print(unghost.__version__)
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # the process is ours
        # Python would search the libraries' million objects for cycles again and again while it
        # imports them, and once more at exit.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    with warnings.catch_warnings():
        warnings.showwarning = _WarningPrinter()
        try:
            arguments = with_ray_address(sys.argv[1:] if arguments is None else arguments)
            return app(arguments, prog_name="unghost", standalone_mode=False) or 0
        except unghost.UnghostError as error:
            note(f"error: {error}")
        except Exception as error:
            # typer bundles its own click in newer releases, so there is no one class to catch.
            if not hasattr(error, "format_message"):
                raise
            note(f"error: {error.format_message()} See --help.")
    return USER_ERROR


class _WarningPrinter:
    """Each warning once, on one line, without the source line that raised it."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, message: Warning | str, *details: object, **more: object) -> None:
        if (text := str(message)) not in self._seen:
            self._seen.add(text)
            note(f"warning: {text}")
