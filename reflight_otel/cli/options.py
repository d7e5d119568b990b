"""Options that several commands share."""

import os

import click


def _use_directory(_context: click.Context, _option: click.Parameter, value: str | None) -> None:
    if value:
        os.environ["REFLIGHT_DIR"] = value


store_option = click.option(
    "--dir",
    metavar="DIR",
    expose_value=False,
    callback=_use_directory,
    help="The store. [default: $REFLIGHT_DIR, else .reflight]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
