"""`tfl completion`, and what the shell is offered for each parameter."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import click
from click.shell_completion import CompletionItem, get_completion_class

from tfl.cli.options import shared_options
from tfl.cli.output.terminal import print_json

_FILES = ("FILE", "FILE...", "IN", "OUT", "A", "[B]")  # By how the help shows a parameter.


def _samples() -> Iterable[str]:
    from tfl.samples import CHATS, sample_graphs

    return [*sample_graphs(), CHATS]


def _ops() -> Iterable[str]:
    from tfl.engine.ops.registry import public_ops

    return [op.name for op in public_ops()]


class _Offering(click.types.StringParamType):
    def __init__(self, words: Callable[[], Iterable[str]] | None) -> None:
        """Without `words`, the shell offers files."""
        self.words = words

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        if self.words is None:
            return [CompletionItem(incomplete, type="file")]
        return [CompletionItem(word) for word in self.words() if word.startswith(incomplete)]


def offer_completions(command: click.Command) -> None:
    """For the parameters that are plain text. click knows the others."""
    names = {"new": _samples, "ops": _ops}
    for parameter in (parameter for parameter in command.params if parameter.type is click.STRING):
        if parameter.metavar == "D":
            parameter.type = _Offering(lambda: ("auto", "numpy", "cpu", "opencl"))
        elif parameter.name == "name" and command.name in names:
            parameter.type = _Offering(names[command.name])
        elif parameter.name in ("file", "files") or parameter.metavar in _FILES:
            parameter.type = _Offering(None)


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@shared_options()
@click.pass_context
def completion_command(ctx: click.Context, shell: str, as_json: bool) -> None:
    """Print the script with which a shell completes tfl's words.

    \b
    Example:
      eval "$(tfl completion bash)"
    """
    completer = get_completion_class(shell)
    assert completer
    script = completer(ctx.find_root().command, {}, "tfl", "_TFL_COMPLETE").source()
    print_json({"script": script}) if as_json else print(script)
