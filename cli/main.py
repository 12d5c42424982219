"""The `tfl` command. It loads only the subcommand that was asked for, and turns every failure into an exit code."""

from __future__ import annotations

import gc
import importlib
import io
import os
import sys
from typing import Any, NoReturn

import click

from tfl.cli.exit_codes import BROKEN_PIPE, FAILED, Ending, exit_on_signals, interrupted
from tfl.devices.host.cores import configure_blas

GROUPS = {
    "Train": ("train", "eval", "sweep", "runs"),
    "Get answers": ("predict", "chat", "serve", "run"),
    "Check": ("validate", "show", "diff", "compare", "bench"),
    "Optimize and ship": ("optimize", "convert", "compile", "place"),
    "Start and look up": ("new", "ops", "schema", "devices", "cache", "completion"),
}
COMMANDS = [name for names in GROUPS.values() for name in names]
_MODULES = {"ops": "reference", "schema": "reference"}  # Any other command lies in the module of its name.


def _drop_output() -> None:
    """Or Python complains of the failed write again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _load(name: str) -> click.Command:
    module = importlib.import_module(f"tfl.cli.commands.{_MODULES.get(name, name)}")
    command: click.Command = getattr(module, f"{name}_command")
    return command


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Lists them by group, in one column. click would cut a summary short where this wraps it."""
        width = max(map(len, COMMANDS))
        for title, names in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(n.ljust(width), _load(n).get_short_help_str(sys.maxsize)) for n in names])

    def invoke(self, ctx: click.Context) -> object:
        from tfl.cli.output.terminal import showing_notices
        from tfl.graphio.input_watch import watching_inputs

        try:
            with showing_notices(), watching_inputs():
                return super().invoke(ctx)
        except BrokenPipeError:  # click would turn it into the exit code 1.
            _drop_output()
            raise SystemExit(BROKEN_PIPE) from None

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            from tfl.graphio.diagnostics import suggest

            if ctx.resilient_parsing:
                return None
            advice = "pass --help" if cmd_name == "help" else suggest(cmd_name, COMMANDS)
            ctx.fail(f"there is no command called {cmd_name}; {advice}")
        command = _load(cmd_name)
        if ctx.resilient_parsing:  # The shell is asking what may follow.
            from tfl.cli.commands.completion import offer_completions

            offer_completions(command)
        return command


@click.group("tfl", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="tfl-graph", prog_name="tfl")
def cli() -> None:
    """Train, run, check and ship models. Each is a graph: a YAML or JSON file, an ONNX or TensorFlow model, or one that
    tfl makes from your table or from a published model's name.

    \b
    Example:
      tfl new table && tfl train table/penguins.csv --target species --out species
      tfl predict species table/new_penguins.csv
      tfl chat hf:HuggingFaceTB/SmolLM2-135M-Instruct
    """


def attempt(arguments: list[str]) -> Ending:
    """Runs a command line."""
    try:
        code = cli.main(arguments, "tfl", standalone_mode=False, obj=arguments)
        sys.stdout.flush()
        return Ending(code if isinstance(code, int) else 0)
    except click.ClickException as error:
        error.show(text := io.StringIO())
        return Ending(error.exit_code, text.getvalue().rstrip())
    except (click.Abort, KeyboardInterrupt):
        return interrupted()
    except SystemExit as error:
        return Ending(error.code if isinstance(error.code, int) else FAILED, "")
    except BrokenPipeError:
        _drop_output()
        return Ending(BROKEN_PIPE, "")
    except Exception as error:
        return Ending(FAILED, _explained(error))


def _explained(error: Exception) -> str:
    import traceback

    from tfl.cli.output.terminal import render_diagnostics
    from tfl.graphio.diagnostics import Diagnostic, TflError

    if isinstance(error, TflError):
        diagnostics = error.diagnostics
    elif isinstance(error, MemoryError):
        diagnostics = [Diagnostic("there is not enough memory")]
    elif isinstance(error, OSError):
        diagnostics = [Diagnostic(f"{error.strerror or error}")]
    else:
        help = "this is a fault in tfl; run again with TFL_DEBUG=1 and report what that prints"
        diagnostics = [Diagnostic(f"internal error: {type(error).__name__}: {error}", help=help)]
    is_debugging = os.environ.get("TFL_DEBUG", "0") not in ("", "0")
    return traceback.format_exc() * is_debugging + render_diagnostics(diagnostics)


def invoke(arguments: list[str]) -> int:
    """Runs a command line, as one of several ranks if it was started so, and gives its exit code."""
    from tfl.cli.cluster.ranks import as_rank, is_rank

    code, message = as_rank(lambda: attempt(arguments)) if is_rank(arguments) else attempt(arguments)
    if message:
        print(message, file=sys.stderr)
    return code


class _Messages(io.FileIO):
    """Standard error. A terminal that has hung up must not keep a job from saving its work."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or 0
        except OSError:
            return len(data)


def _open_standard_streams() -> None:
    """A daemon may start a job with some of them closed, and a file that got such a number would be printed into."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if os.name == "posix":
        sys.stderr = io.TextIOWrapper(
            _Messages(2, "w", closefd=False), sys.stderr.encoding, "backslashreplace", write_through=True
        )


def main() -> NoReturn:
    # A graph is many small objects that all stay alive, so collecting often would only cost time.
    gc.set_threshold(200_000, 20, 50)
    configure_blas()
    exit_on_signals()
    _open_standard_streams()
    code = invoke(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # The command has failed already, and has said why.
        _drop_output()
    gc.freeze()  # Spares the interpreter's last collection.
    sys.exit(code)
