"""The options that narrow a report to some of the runs."""

import re
from datetime import UTC, datetime, timedelta

import click

_UNITS = {"s": "seconds", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def _moment(_context: click.Context, _option: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]+)", text.strip().lower()):
            names = (name for unit, name in _UNITS.items() if age[2] in (unit, name, name[:-1]))
            return datetime.now(UTC) - timedelta(**{next(names): float(age[1])})
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError, StopIteration):
        raise click.BadParameter(
            f"{text!r} is neither a date, such as 2026-07-15, nor an age, such as 7d "
            f"(the units are {', '.join(_UNITS)})"
        ) from None


since_option = click.option(
    "--since",
    metavar="WHEN",
    callback=_moment,
    help="Only runs started since a date (2026-07-15) or within an age (7d).",
)
name_option = click.option("--name", help="Only runs of this name or agent.")
