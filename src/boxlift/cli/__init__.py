"""The `boxlift` command. Only the subcommand that runs is loaded, since some must answer at once."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any

import typer

from boxlift.cli.reporting import report

__all__ = ["main"]

# Each is the function `NAME_command` of the module `NAME`.
_COMMANDS: dict[str, dict[str, Any]] = {
    "explain": {},
    "run": {},
    "compile": {},
    "emulate": {},
    "opt": {
        "add_help_option": False,
        "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
    },
}


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(invoke_without_command=True)(_group)
    try:
        for name in [name for name in arguments[:1] if name in _COMMANDS] or _COMMANDS:
            command = getattr(import_module(f"{__name__}.{name}"), f"{name}_command")
            app.command(name, **_COMMANDS[name])(command)
        app(arguments, prog_name="boxlift")
    except Exception as error:
        report(error)
        sys.exit(1)


def _group(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Compile and run programs for Hopper's tile copies (TMA) and mbarriers, with or without a GPU."""
    if version:
        from importlib import metadata

        print(f"boxlift {metadata.version('boxlift')}")
        raise typer.Exit
