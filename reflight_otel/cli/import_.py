"""`reflight import`"""

from collections.abc import Sequence
from typing import Any

import click

from reflight_otel.api.importing import Imported, import_spans
from reflight_otel.cli import render
from reflight_otel.cli.options import json_option, store_option
from reflight_otel.cli.render import Cell, count_of
from reflight_otel.importers.files import read_paths
from reflight_otel.schemas.layout import Layout

_HEADER = ("", "RUN", "NAME", "STATUS", "MODEL CALLS", "TOOLS", "TOKENS", "COST", "REPLAYS")


@click.command("import")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@json_option
@store_option
def command(paths: tuple[str, ...], as_json: bool) -> None:
    """Import recordings, traces and transcripts. Importing again changes nothing.

    PATH is a file, a folder, or - for standard input. The format is told from the content: a
    recording, OTLP JSON or protobuf, exported Parquet, Reflight's events.jsonl, or Claude Code's
    stream-json. If any file is broken, nothing is imported.
    """
    spans = read_paths(paths, render.hint)
    imported = import_spans(spans, Layout.find())
    if as_json:
        render.print_json(list(map(_as_json, imported)))
    elif imported:
        _print(imported)
    traced = {item.run.trace_id for item in imported}
    if others := {(s.trace_id, s.span_id) for s in spans if s.trace_id not in traced}:
        query = render.next_command("sql", "from spans")
        render.hint(f"Kept {count_of(len(others), 'span')} outside any run; see {query}")
    elif not spans:
        render.hint("There were no spans to import.")


def _why_no_replay(item: Imported) -> str | None:
    return item.problem if item.state == "damaged" else item.run.no_replay_reason


def _as_json(item: Imported) -> dict[str, Any]:
    reason = _why_no_replay(item)
    return {
        **render.plain(item.run),
        "replayable": reason is None,
        "no_replay_reason": reason,
        "action": item.action,
        "state": item.state,
        "problem": item.problem,
        "notes": item.notes,
    }


def _print(imported: Sequence[Imported]) -> None:
    render.print_table(_HEADER, list(map(_row, imported)), right=(4, 5, 6, 7), flexible=(2,))
    for item in imported:
        said = list(item.notes)
        if item.state == "damaged":
            said.append(f"damaged, and kept as it came: {item.problem}")
        elif reason := _why_no_replay(item):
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
        Cell("no" if _why_no_replay(item) else "yes"),
    ]
