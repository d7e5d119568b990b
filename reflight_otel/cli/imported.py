"""The report of runs that came into the store."""

from collections.abc import Sequence
from typing import Any

from reflight_otel.api.importing import Imported
from reflight_otel.cli import render
from reflight_otel.cli.render import Cell

_HEADER = ("", "RUN", "NAME", "STATUS", "MODEL CALLS", "TOOLS", "TOKENS", "COST", "REPLAYS")


def imported_json(item: Imported) -> dict[str, Any]:
    return {
        **render.plain(item.run),
        "replayable": item.no_replay is None,
        "no_replay_reason": item.no_replay,
        "action": item.action,
        "state": item.state,
        "problem": item.problem,
        "notes": item.notes,
    }


def print_imported(imported: Sequence[Imported]) -> None:
    render.print_table(_HEADER, list(map(_row, imported)), right=(4, 5, 6, 7), flexible=(2,))
    for item in imported:
        said = list(item.notes)
        if item.state == "damaged":
            said.append(f"damaged, and kept as it came: {item.problem}")
        elif reason := item.no_replay:
            said.append(f"does not replay: {reason}")
        for text in said:
            render.echo(render.one_line(f"{item.run_id[:8]}: {text}"))


def _row(item: Imported) -> list[Cell]:
    run = item.run
    status = item.state if item.state == "damaged" else run.status
    return [
        Cell(item.action, "dim" if item.action == "unchanged" else None),
        Cell(render.one_line(run.run_id[:8])),
        Cell(render.one_line(run.name or "")),
        Cell(status, render.COLOURS.get(status, "red")),
        Cell(f"{run.llm_calls:,}"),
        Cell(f"{run.tool_calls:,}"),
        Cell(render.tokens(run.input_tokens, run.output_tokens) if run.llm_calls else ""),
        Cell(render.run_cost(run)),
        Cell("no" if item.no_replay else "yes"),
    ]
