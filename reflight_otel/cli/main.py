"""The `reflight` command. A subcommand is imported only when it runs, so that help is instant."""

import atexit
import gc
import os
import sys
from importlib import import_module

import click

from reflight_otel.cli.commands import COMMANDS
from reflight_otel.schemas.errors import ReflightError
from reflight_otel.schemas.terminal import printable


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"reflight_otel.cli.{COMMANDS[cmd_name].module}")
        command: click.Command = module.command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section in dict.fromkeys(entry.section for entry in COMMANDS.values()):
            with formatter.section(section):
                formatter.write_dl(
                    [(name, e.summary) for name, e in COMMANDS.items() if e.section == section]
                )


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--dir", "directory", metavar="DIR", help="The store. [default: .reflight]")
@click.version_option(package_name="reflight-otel", message="%(package)s %(version)s")
def reflight(directory: str | None) -> None:
    """A flight recorder for AI agents. Start with `reflight demo`."""
    if directory:
        os.environ["REFLIGHT_DIR"] = directory


def main() -> None:
    atexit.register(gc.freeze)  # Collecting every module on the way out is a seventh of a command.
    try:
        reflight(prog_name="reflight")
    except ReflightError as error:
        click.echo(f"reflight: {printable(str(error))}", err=True)
        sys.exit(2)
