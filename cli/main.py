"""The `tfl` command. It loads only the subcommand that was asked for, and turns every failure into an exit code."""

from __future__ import annotations

import gc
import importlib
import os
import signal
import sys
from typing import NoReturn

import click

# Each command's module, in the order of `tfl --help`.
COMMANDS = {
    "validate": "validate",
    "run": "run",
    "train": "train",
    "eval": "train",
    "optimize": "optimize",
    "compare": "optimize",
    "convert": "convert",
    "bench": "bench",
    "show": "show",
    "devices": "devices",
    "ops": "reference",
    "schema": "reference",
    "new": "new",
}
FAILED, CHECK_FAILED, INTERRUPTED, BROKEN_PIPE = 1, 3, 130, 141


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            from tfl.graphio.diagnostics import suggest

            if ctx.resilient_parsing:
                return None
            ctx.fail(f"there is no command called {cmd_name}; {suggest(cmd_name, COMMANDS)}")
        command: click.Command = getattr(
            importlib.import_module(f"tfl.cli.{COMMANDS[cmd_name]}"), f"{cmd_name}_command"
        )
        return command


@click.group("tfl", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="tfl-graph", prog_name="tfl")
def cli() -> None:
    """Validate, optimize, run, train and benchmark dataflow graphs written in YAML or JSON.

    \b
    Example:
      tfl new digits && tfl train digits/digits.yaml
    """


def invoke(arguments: list[str] | None = None) -> int:
    """Runs a command line, and gives its exit code."""
    from tfl.cli.rendering import print_diagnostics
    from tfl.graphio.diagnostics import Diagnostic, TflError

    try:
        code = cli.main(arguments, "tfl", standalone_mode=False)
        sys.stdout.flush()
        return code if isinstance(code, int) else 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python complains again as it exits.
        return BROKEN_PIPE
    except Exception as error:
        if os.environ.get("TFL_DEBUG", "0") not in ("", "0"):
            import traceback

            traceback.print_exc()
        if isinstance(error, TflError):
            print_diagnostics(error.diagnostics)
        elif isinstance(error, MemoryError | OSError):
            print_diagnostics(
                [
                    Diagnostic(
                        f"{error.strerror or error}" if isinstance(error, OSError) else "there is not enough memory"
                    )
                ]
            )
        else:
            help = "this is a fault in tfl; run again with TFL_DEBUG=1 and report what that prints"
            print_diagnostics([Diagnostic(f"internal error: {type(error).__name__}: {error}", help=help)])
        return FAILED


def main() -> NoReturn:
    # A graph is many small objects that all stay alive, so collecting often would only cost time.
    gc.set_threshold(200_000, 20, 50)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    code = invoke()
    gc.freeze()  # Spares the interpreter's last collection.
    sys.exit(code)
