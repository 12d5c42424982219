"""Every command's arguments and flags, as plain data. Run as a program, it prints the installed tfl's."""

import click

from tfl.cli.main import COMMANDS, cli


def _form(parameter):
    """How it is written on a command line: what it takes, and whether it may be repeated or left out."""
    if getattr(parameter, "is_flag", False) or getattr(parameter, "count", False):
        return ["switch"]
    repeats = parameter.multiple or parameter.nargs == -1
    choices = [f"={choice}" for choice in getattr(parameter.type, "choices", ())]
    return ["value", *["repeats"] * repeats, *["optional"] * (not parameter.required), *choices]


def command_table():
    """From `COMMAND FLAG`, or `COMMAND POSITION` for an argument, to the words of its form."""
    table = {}
    for name in COMMANDS:
        parameters = cli.get_command(click.Context(cli), name).params
        arguments = [parameter for parameter in parameters if isinstance(parameter, click.Argument)]
        for parameter in parameters:
            for word in [arguments.index(parameter) + 1] if parameter in arguments else parameter.opts:
                table[f"{name} {word}"] = _form(parameter)
    return table


if __name__ == "__main__":
    print("".join(f"{key} {' '.join(form)}\n" for key, form in command_table().items()), end="")
