"""`reflight import`"""

import click

from reflight_otel.api.importing import import_spans
from reflight_otel.api.last_import import note_import
from reflight_otel.cli import render
from reflight_otel.cli.imported import imported_json, print_imported
from reflight_otel.cli.options import json_option, store_option
from reflight_otel.cli.render import count_of
from reflight_otel.importers.files import read_paths
from reflight_otel.schemas.layout import Layout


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
    imported = import_spans(spans, layout := Layout.find())
    note_import(layout, [item.run for item in imported])
    if as_json:
        render.print_json(list(map(imported_json, imported)))
    elif imported:
        print_imported(imported)
    traced = {item.run.trace_id for item in imported}
    if others := {(s.trace_id, s.span_id) for s in spans if s.trace_id not in traced}:
        query = render.next_command("sql", "from spans")
        render.hint(f"Kept {count_of(len(others), 'span')} outside any run; see {query}")
    elif not spans:
        render.hint("There were no spans to import.")
