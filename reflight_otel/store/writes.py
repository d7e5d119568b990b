"""Changes to the store's tables. The caller holds the transaction."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Final

from reflight_otel.schemas.run import Finding
from reflight_otel.store.cells import Offset
from reflight_otel.store.cells import Row as Row
from reflight_otel.store.cells import storable as storable
from reflight_otel.store.cells import to_json as to_json
from reflight_otel.store.database import Connection
from reflight_otel.store.migrations import script
from reflight_otel.store.packed import Packed

_NAMES: Final = """SELECT unnest(from_json(?::VARCHAR, '["VARCHAR"]')) AS name"""


def add_spans(connection: Connection, spans: Sequence[Row]) -> None:
    rows = Packed()
    for row in spans:
        rows.add_span(row)
    add_packed(connection, rows)


def add_packed(connection: Connection, rows: Packed) -> None:
    """Of two copies of a span, an ended one wins, then one recorded here, then the first."""
    spans, chunks, outranked = dict(rows.spans), dict(rows.chunks), []
    query = f"""
        SELECT rowid, trace_id, span_id, end_ns IS NOT NULL, is_local FROM internal.spans
        WHERE trace_id IN ({_NAMES}) AND span_id IN ({_NAMES})
    """
    ids = {key[0] for key in spans}, {key[1] for key in spans}
    for row, trace_id, span_id, *rank in _fetch(connection, query, *ids):
        if (key := (trace_id, span_id)) in spans and spans[key][0] > tuple(rank):
            outranked.append(row)
        else:
            spans.pop(key, None)
    if outranked:
        query = "DELETE FROM internal.spans WHERE rowid IN (SELECT unnest(?::BIGINT[]))"
        connection.execute(query, [outranked])
    query = f"SELECT chunk_table, id FROM internal.chunks WHERE chunk_table IN ({_NAMES})"
    for held in _fetch(connection, query, {key[0] for key in chunks}):
        chunks.pop(held, None)
    new = Packed(spans, chunks)
    _insert(connection, "spans", new.span_texts())
    _insert(connection, "chunks", new.chunk_texts())


def summarize(connection: Connection, touched: Collection[str], live: Collection[str]) -> list[str]:
    """Bring up to date these runs and any whose writers have died. Returns those that are over."""
    stage_names(connection, "live", live)
    stage_names(connection, "touched", touched)
    connection.execute("""
        INSERT INTO touched
        SELECT run_id FROM (SELECT run_id, unnest(writers) AS writer FROM internal.runs
                            WHERE status = 'running')
        GROUP BY run_id HAVING NOT bool_or(writer IN (FROM live))
    """)
    if not connection.execute("FROM touched LIMIT 1").fetchall():
        return []
    connection.execute(script("summarize"))
    over = "SELECT run_id FROM internal.runs WHERE run_id IN (FROM touched) AND status <> 'running'"
    return [run_id for (run_id,) in connection.execute(over).fetchall()]


def read_offsets(connection: Connection) -> dict[str, Offset]:
    rows = connection.execute("FROM internal.offsets").fetchall()
    return {segment: Offset(size, lines) for segment, size, lines in rows}


def write_offsets(connection: Connection, offsets: Mapping[str, Offset]) -> None:
    connection.execute("DELETE FROM internal.offsets")
    rows = ({"segment": segment, **at._asdict()} for segment, at in offsets.items())
    _insert(connection, "offsets", list(map(to_json, rows)))


def add_findings(connection: Connection, findings: Sequence[Finding]) -> None:
    """A finding replaces an earlier one of the same run, step, fingerprint and source."""
    _stage(connection, "findings", [asdict(finding) for finding in findings])
    connection.execute("""
        DELETE FROM internal.findings f USING staged n
        WHERE f.run_id = n.run_id AND f.step IS NOT DISTINCT FROM n.step
            AND f.fingerprint = n.fingerprint AND f.source = n.source;
        INSERT INTO internal.findings
        SELECT DISTINCT ON (run_id, step, fingerprint, source) * FROM staged
    """)


def set_findings(
    connection: Connection, run_ids: Collection[str], source: str, findings: Sequence[Finding]
) -> None:
    """In place of this source's earlier findings on these runs. Those of others stay."""
    _forget(connection, "findings", run_ids, source)
    if findings:
        add_findings(connection, findings)


def set_evaluations(
    connection: Connection, run_ids: Collection[str], source: str, events: Sequence[Row]
) -> None:
    _forget(connection, "evaluations", run_ids, source)
    _stage(connection, "evaluations", events)
    connection.execute("INSERT INTO internal.evaluations FROM staged")


def _forget(connection: Connection, table: str, run_ids: Collection[str], source: str) -> None:
    stage_names(connection, "reviewed", run_ids)
    query = f"DELETE FROM internal.{table} WHERE source = ? AND run_id IN (FROM reviewed)"
    connection.execute(query, [storable(source)])


def set_costs(connection: Connection, rows: Sequence[Row]) -> None:
    """Each row has a span's ids, its cost, and its attributes with that cost among them."""
    _stage(connection, "spans", rows)
    connection.execute("""
        UPDATE internal.spans s
        SET cost_usd = n.cost_usd, attributes = n.attributes, derived = n.derived
        FROM staged n WHERE s.trace_id = n.trace_id AND s.span_id = n.span_id
    """)


def delete_runs(connection: Connection, run_ids: Collection[str]) -> set[str]:
    """With the application's spans in their traces, unless another run shares the trace.

    Returns the writers whose journals held them.
    """
    stage_names(connection, "doomed", run_ids)
    query = "SELECT DISTINCT unnest(writers) FROM internal.runs WHERE run_id IN (FROM doomed)"
    writers = {writer for (writer,) in connection.execute(query).fetchall()}
    connection.execute("""
        DELETE FROM internal.spans WHERE run_id IS NULL AND trace_id IN (
            SELECT trace_id FROM internal.runs
            GROUP BY trace_id HAVING bool_and(run_id IN (FROM doomed)))
    """)
    # A report quotes its runs' answers, so it goes with the last of them.
    connection.execute("""
        DELETE FROM internal.batches WHERE batch_id IN (
            SELECT batch_id FROM internal.runs
            GROUP BY batch_id HAVING bool_and(run_id IN (FROM doomed)))
    """)
    for table in ("spans", "chunks", "findings", "evaluations", "runs"):
        connection.execute(f"DELETE FROM internal.{table} WHERE run_id IN (FROM doomed)")
    return writers


def delete_stray_spans(connection: Connection, before_ns: int) -> int:
    """The application's old spans in traces that hold no run. Returns how many."""
    query = """
        DELETE FROM internal.spans WHERE run_id IS NULL AND start_ns < ?
            AND trace_id NOT IN (SELECT trace_id FROM internal.runs)
    """
    return int(connection.execute(query, [before_ns]).fetchall()[0][0])


def stage_names(connection: Connection, table: str, names: Collection[str]) -> None:
    connection.execute(f"CREATE OR REPLACE TEMP TABLE {table} AS {_NAMES}", [to_json(list(names))])


def replace_rows(
    connection: Connection, table: str, rows: Sequence[Row], key: Sequence[str]
) -> None:
    _stage(connection, table, rows)
    same = " AND ".join(f"old.{name} IS NOT DISTINCT FROM staged.{name}" for name in key)
    connection.execute(f"DELETE FROM internal.{table} old USING staged WHERE {same}")
    connection.execute(f"INSERT INTO internal.{table} FROM staged")


def _fetch(connection: Connection, query: str, *names: Collection[str]) -> list[Any]:
    lists = [to_json(list(each)) for each in names]
    return connection.execute(query, lists).fetchall() if all(names) else []


def _insert(connection: Connection, table: str, texts: list[str]) -> None:
    if texts:
        connection.execute(f"INSERT INTO internal.{table} {_unpacking(connection, table)}", [texts])


def _stage(connection: Connection, table: str, rows: Sequence[Row]) -> None:
    """Fill `staged`, shaped like the table."""
    query = f"CREATE OR REPLACE TEMP TABLE staged AS {_unpacking(connection, table)}"
    connection.execute(query, [list(map(to_json, rows))])


def _unpacking(connection: Connection, table: str) -> str:
    """A query for the table's rows from a list with the JSON of each: the quickest way in."""
    columns = connection.execute(f"DESCRIBE internal.{table}").fetchall()
    shape = json.dumps({name: "VARCHAR" if kind == "JSON" else kind for name, kind, *_ in columns})
    return f"SELECT unnest(from_json(j, '{shape}')) FROM (SELECT unnest(?::VARCHAR[]) AS j)"
