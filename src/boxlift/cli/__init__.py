"""The `boxlift` command. Each subcommand imports the compiler only when it runs."""

import sys
from collections.abc import Sequence

import typer

from boxlift.cli import compile, emulate, opt, run
from boxlift.cli.reporting import report

__all__ = ["main"]

_app = typer.Typer(
    help="Compile and run programs for Hopper's tile copies (TMA) and mbarriers, with or without a GPU.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
_app.command("run")(run.run_command)
_app.command("compile")(compile.compile_command)
_app.command("emulate")(emulate.emulate_command)
_app.command(
    "opt", add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)(opt.opt_command)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        _app(arguments, prog_name="boxlift")
    except Exception as error:
        report(error)
        sys.exit(1)
