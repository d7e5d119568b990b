"""Our own queries."""

import difflib
import json
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any, Final

from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.errors import RunNotFound
from reflight_otel.schemas.run import JUDGE_AGENT, Finding, Run, RunSummary
from reflight_otel.store.cells import Row, steps_of, storable
from reflight_otel.store.database import Connection

_SUMMARY: Final = ", ".join(field.name for field in fields(RunSummary))
STEP: Final = """span_id, kind, call, name, within, start_ns, end_ns, outcome, is_error, problem,
    result, arguments, call_id, provider, request_model, model, http_status, input_tokens,
    output_tokens, cost_usd, requested_tools, finish_reason"""
SPAN: Final = """run_id, trace_id, span_id, parent_span_id, name, span_kind, start_ns, end_ns,
    error, attributes, derived, rest, request, chunk_table, ranges, response, is_local"""


def rows(connection: Connection, query: str, parameters: Sequence[Any] = ()) -> list[Row]:
    values = [storable(value) if isinstance(value, str) else value for value in parameters]
    cursor = connection.execute(query, values)
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


def spans_where(connection: Connection, condition: str, parameters: Sequence[Any] = ()) -> str:
    """A FROM clause for the spans that meet a condition on ids, with the same parameters.

    It adds their times, by which a scan can pass over most of a large store's text.
    """
    spans = f"FROM internal.spans WHERE {condition}"
    query = f"SELECT min(start_ns) AS first, max(start_ns) AS last {spans}"
    (times,) = rows(connection, query, parameters)
    return f"{spans} AND start_ns BETWEEN {times['first'] or 0:d} AND {times['last'] or 0:d}"


def summaries(
    connection: Connection, conditions: Sequence[tuple[str, Any]] = (), limit: int | None = None
) -> list[RunSummary]:
    """Newest first. Each condition is SQL of ours with one `?`, and the value for it."""
    where = " AND ".join(["true", *(clause for clause, _ in conditions)])
    query = f"SELECT {_SUMMARY} FROM runs WHERE {where} ORDER BY started_at DESC, run_id DESC"
    if limit is not None:
        query += f" LIMIT {min(max(int(limit), 0), 2**31)}"
    return [RunSummary(**row) for row in rows(connection, query, [v for _, v in conditions])]


def find_run(connection: Connection, ref: str) -> str | None:
    """The run that `ref` names: `last`, an id, the newest of a name, or the start of one id."""

    def newest(where: str, *values: str, limit: int = 1) -> list[str]:
        query = f"SELECT run_id FROM internal.runs WHERE {where} ORDER BY start_ns DESC, 1 DESC"
        return [row["run_id"] for row in rows(connection, f"{query} LIMIT {limit}", values)]

    if ref == "last":
        found = newest("agent IS DISTINCT FROM ?", JUDGE_AGENT) or newest("true")
    else:
        found = newest("run_id = ?", ref) or newest("name = ?", ref)
    if not found and ref:
        found = newest("starts_with(run_id, ?)", ref, limit=4) or newest(
            "trace_id = ?", ref, limit=4
        )
    if len(found) > 1:
        raise RunNotFound(f"{ref!r} fits several runs ({', '.join(found)}); give more of the id")
    return found[0] if found else None


def is_latest(connection: Connection, run_id: str, since_ns: int) -> bool:
    """Whether the run is stored, and no other agent's has started since."""
    query = """
        SELECT bool_or(run_id = $1)
            AND NOT bool_or(start_ns > $2 AND run_id <> $1 AND agent IS DISTINCT FROM $3) AS holds
        FROM internal.runs
    """
    return bool(rows(connection, query, [run_id, since_ns, JUDGE_AGENT])[0]["holds"])


def any_running(connection: Connection) -> bool:
    return bool(rows(connection, "SELECT 1 FROM internal.runs WHERE status = 'running' LIMIT 1"))


def any_other_spans(connection: Connection) -> bool:
    """Whether another instrumentation's spans are stored."""
    return bool(rows(connection, "SELECT 1 FROM internal.spans WHERE run_id IS NULL LIMIT 1"))


def near_names(connection: Connection, ref: str) -> list[str]:
    query = """
        SELECT name FROM internal.runs WHERE name IS NOT NULL
        GROUP BY name ORDER BY jaro_winkler_similarity(lower(name), lower(?)) DESC LIMIT 50
    """
    names = [row["name"] for row in rows(connection, query, [ref])]
    holding = [name for name in names if ref and ref.lower() in name.lower()]
    return list(dict.fromkeys(difflib.get_close_matches(ref, [*names, "last"]) + holding))[:3]


def run(connection: Connection, run_id: str) -> Run:
    (summary,) = rows(connection, f"SELECT {_SUMMARY} FROM runs WHERE run_id = ?", [run_id])
    query = "FROM findings WHERE run_id = ? ORDER BY step NULLS LAST, label, fingerprint"
    findings = tuple(Finding(**row) for row in rows(connection, query, [run_id]))
    spans = spans_where(connection, "run_id = ?", [run_id])
    query = f"SELECT {STEP} {spans} AND step IS NOT NULL ORDER BY step"
    steps = steps_of(rows(connection, query, [run_id]))
    notes = dict.fromkeys(_notes(connection, spans, run_id))
    return Run(**summary, steps=steps, findings=findings, notes=tuple(notes))


def span_rows(connection: Connection, run_id: str, step: int | None = None) -> list[Row]:
    """The root, the parts, then the calls by step."""
    only = "" if step is None else f"AND step = {step:d}"
    order = "kind IS DISTINCT FROM 'run', step NULLS FIRST, start_ns, span_id"
    spans = spans_where(connection, "run_id = ?", [run_id])
    query = f"SELECT {SPAN} {spans} {only} ORDER BY {order}"
    found = rows(connection, query, [run_id])
    if found and step is None:
        _add_evaluations(connection, run_id, found[0])
    return found


def _add_evaluations(connection: Connection, run_id: str, root: Row) -> None:
    query = "SELECT name, time_ns, attributes FROM internal.evaluations WHERE run_id = ?"
    if events := rows(connection, f"{query} ORDER BY time_ns, rowid", [run_id]):
        rest = json.loads(root["rest"] or "{}")
        added = [event | {"attributes": json.loads(event["attributes"])} for event in events]
        root["rest"] = json.dumps(rest | {"events": [*rest.get("events", ()), *added]})


def chunk_tables(connection: Connection, run_id: str) -> dict[str, dict[int, bytes]]:
    query = "SELECT chunk_table, id, encode(text) FROM internal.chunks WHERE run_id = ?"
    tables: dict[str, dict[int, bytes]] = {}
    for table, chunk_id, data in connection.execute(query, [run_id]).fetchall():
        tables.setdefault(table, {})[chunk_id] = data
    return tables


def unpriced_rows(connection: Connection, page: int = 5000) -> Iterator[list[Row]]:
    """Model calls with tokens but no cost, a page at a time. Rows may change between pages."""
    connection.execute("""
        CREATE OR REPLACE TEMP TABLE unpriced AS
        SELECT trace_id, span_id, row_number() OVER () - 1 AS n FROM internal.spans
        WHERE kind = 'llm' AND cost_usd IS NULL AND input_tokens IS NOT NULL
    """)
    query = f"""
        SELECT {SPAN} FROM internal.spans
        SEMI JOIN (FROM unpriced WHERE n // {page} = ?) USING (trace_id, span_id)
    """
    number = 0
    while found := rows(connection, query, [number]):
        yield found
        number += 1


def _notes(connection: Connection, spans: str, run_id: str) -> Iterator[str]:
    query = f"""
        SELECT from_json(TRY_CAST(attributes ->> '{attr.RUN_NOTES}' AS JSON), '["VARCHAR"]') AS said
        {spans} AND kind IN ('run', 'part') ORDER BY start_ns
    """
    for row in rows(connection, query, [run_id]):
        yield from filter(None, row["said"] or ())
