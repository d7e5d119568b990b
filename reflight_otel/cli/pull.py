"""`reflight pull`"""

import click

from reflight_otel.api.importing import import_spans
from reflight_otel.api.last_import import note_import
from reflight_otel.api.pulling import fetch_trace
from reflight_otel.cli import render
from reflight_otel.cli.imported import imported_json, print_imported
from reflight_otel.cli.options import json_option, store_option
from reflight_otel.importers.backends.table import BACKENDS
from reflight_otel.schemas.layout import Layout


@click.command("pull")
@click.argument("trace_id")
@click.option("--from", "source", type=click.Choice(list(BACKENDS), False), required=True)
@click.option("--url", help="The backend's web address. [default: its usual port on localhost]")
@click.option(
    "-H",
    "--header",
    "headers",
    metavar="'NAME: VALUE'",
    multiple=True,
    help="Send this header. Also $REFLIGHT_PULL_HEADERS, one to a line.",
)
@click.option("--project", help="The Phoenix project. [default: all are searched]")
@json_option
@store_option
def command(
    trace_id: str,
    source: str,
    url: str | None,
    headers: tuple[str, ...],
    project: str | None,
    as_json: bool,
) -> None:
    """Fetch the runs of a trace from a tracing backend. Pulling again adds what came since.

    \b
      reflight pull 4bf92f3577b34da6a3ce929d0e0e4736 --from phoenix --url http://localhost:6006
      reflight replay last -- python agent.py
    """
    spans = fetch_trace(trace_id, source, url=url, headers=headers, project=project)
    imported = import_spans(spans, layout := Layout.find())
    note_import(layout, [item.run for item in imported])
    if as_json:
        render.print_json(list(map(imported_json, imported)))
    elif imported:
        print_imported(imported)
    if not imported:
        kept = render.count_of(len(spans), "span")
        query = render.next_command("sql", "from spans")
        render.hint(f"The trace has no model or tool call. Kept its {kept}; see {query}")
    elif any(item.state == "incomplete" for item in imported):
        render.hint("If the run is still going, or its spans are still on their way, pull again.")
    elif run_id := next((item.run_id for item in imported if not item.no_replay), None):
        render.hint(f"Next: {render.next_command('replay', run_id[:8])} -- CMD")
