"""Text, numbers and tables for a terminal. Recorded text is never obeyed as markup or escapes."""

import json
import math
import os
import shlex
import shutil
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Final, NamedTuple

import click
from rich.cells import cell_len, set_cell_size

from reflight_otel.schemas.reports import Spend
from reflight_otel.schemas.run import RunSummary
from reflight_otel.schemas.terminal import printable

COLOURS: Final = {
    "completed": "green",
    "pass": "green",
    "running": "cyan",
    "incomplete": "yellow",
    "warn": "yellow",
    "error": "red",
    "killed": "red",
    "fail": "red",
}
_GAP: Final = "  "
_NARROWEST: Final = 12
_LONGEST_CELL: Final = 2000


class Cell(NamedTuple):
    text: str
    colour: str | None = None
    """A colour's name, or `dim` or `bold`."""


def styled(text: str, colour: str | None) -> str:
    if colour == "dim":
        return click.style(text, dim=True)
    if colour == "bold":
        return click.style(text, bold=True)
    return click.style(text, fg=colour) if colour else text


def echo(text: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    colour = False if os.environ.get("NO_COLOR") else None
    click.echo(text.encode(encoding, "replace").decode(encoding), color=colour)


def hint(text: str) -> None:
    click.echo(styled(printable(text), "dim"), err=True)


def next_command(*words: str) -> str:
    """A command to suggest, which names the store if that is not the usual one."""
    directory = os.environ.get("REFLIGHT_DIR")
    is_usual = not directory or os.path.abspath(directory) == os.path.abspath(".reflight")
    return shlex.join(["reflight", *words, *([] if is_usual else ["--dir", str(directory)])])


def suggest(*commands: Sequence[str]) -> None:
    for position, words in enumerate(commands):
        hint(("      " if position else "\nNext: ") + next_command(*words))


def one_line(text: str) -> str:
    return printable(" ".join(text[:_LONGEST_CELL].split()))


def width() -> int:
    return shutil.get_terminal_size((120, 24)).columns


def clip(text: str, cells: int) -> str:
    return text if cell_len(text) <= cells else set_cell_size(text, max(cells - 1, 0)) + "…"


def print_table(
    header: Sequence[str],
    rows: Sequence[Sequence[Cell]],
    *,
    right: Collection[int] = (),
    flexible: Collection[int] = (),
) -> None:
    """Cells hold printable lines. The `flexible` columns are clipped to fit the terminal."""
    lines = [[Cell(title, "dim") for title in header], *rows]
    widths = [max(cell_len(line[i].text) for line in lines) for i in range(len(header))]
    excess = sum(widths) + len(_GAP) * (len(widths) - 1) - width()
    while excess > 0 and flexible:
        widest = max(flexible, key=widths.__getitem__)
        if widths[widest] <= _NARROWEST:
            break
        widths[widest], excess = widths[widest] - 1, excess - 1

    def padded(index: int, cell: Cell) -> str:
        text = clip(cell.text, widths[index])
        space = " " * (widths[index] - cell_len(text))
        text = styled(text, cell.colour) if text else ""
        return space + text if index in right else text + space

    echo("\n".join(_GAP.join(map(padded, range(len(line)), line)).rstrip() for line in lines))


def duration(ms: float) -> str:
    if ms < 999.5:
        return f"{ms:.1f} ms" if ms < 9.95 else f"{ms:.0f} ms"
    if ms < 59_950:
        return f"{ms / 1000:.1f} s"
    minutes, seconds = divmod(round(ms / 1000), 60)
    return f"{minutes}m {seconds:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    if 0 < amount < 0.000001:
        return "<$0.000001"
    return f"${amount:,.{2 if amount >= 1 or amount == 0 else 4 if amount >= 0.001 else 6}f}"


def run_cost(run: RunSummary | Spend) -> str:
    if run.cost_usd is None and run.known_cost_usd:
        return f"{dollars(run.known_cost_usd)} + unknown"
    return dollars(run.cost_usd) if run.llm_calls else ""


def tokens(given: int | None, made: int | None) -> str:
    if given is None and made is None:
        return "unknown"
    return "→".join("?" if count is None else f"{count:,}" for count in (given, made))


def local_time(moment: datetime) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def print_json(value: Any) -> None:
    click.echo(to_json(value, indent=2))


def to_json(value: Any, indent: int | None = None) -> str:
    """ASCII, so that it is safe in any terminal and locale."""
    return json.dumps(plain(value), indent=indent)


def plain(value: Any) -> Any:
    """As JSON can hold it without rounding. A number that it cannot hold becomes a string."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Decimal):
        return float(value) if Decimal(repr(float(value))) == value else str(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
