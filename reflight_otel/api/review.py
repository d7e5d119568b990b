"""Applies the rules to stored runs, from their columns, so that no response is parsed again."""

import os
from collections.abc import Collection

from reflight_otel.analysis.findings import apply_rules
from reflight_otel.analysis.offers import Offers
from reflight_otel.analysis.rules.evidence import Asked, Evidence
from reflight_otel.api.notices import notify
from reflight_otel.api.rows import span_of
from reflight_otel.exporters.line_reader import assemble
from reflight_otel.schemas.errors import FormatError
from reflight_otel.schemas.payload import Payload
from reflight_otel.schemas.run import RULE_SOURCE, Finding
from reflight_otel.store import writes
from reflight_otel.store.cells import Row, steps_of
from reflight_otel.store.database import Connection
from reflight_otel.store.review_reads import Stored, stored_runs


def review(connection: Connection, run_ids: Collection[str]) -> None:
    """In the transaction that stores the runs. A run comes here again if it gains spans."""
    if run_ids:
        found = [finding for run in stored_runs(connection, run_ids) for finding in _findings(run)]
        writes.set_findings(connection, run_ids, RULE_SOURCE, found)


def _findings(run: Stored) -> tuple[Finding, ...]:
    try:
        return apply_rules(_evidence(run))
    except Exception as error:
        # One run that trips a rule must neither block the journal behind it, nor pass.
        if os.environ.get("REFLIGHT_DEBUG"):
            raise
        detail = f"the rules could not be applied: {error!r}"
        notify(f"run {run.run_id[:8]}: {detail}")
        finding = Finding(
            run_id=run.run_id,
            step=None,
            label="unchecked",
            severity="warn",
            fingerprint="unchecked",
            detail=detail,
            source=RULE_SOURCE,
        )
        return (finding,)


def _evidence(run: Stored) -> Evidence:
    offers, asked = Offers(), list[Asked]()
    for step, row in enumerate(run.calls):
        if row["requested_tools"]:
            asked += offers.asked(step, row, _request(row, run), row["definitions"])
    root = span_of(run.root, {}) if run.root else None
    return Evidence(run.run_id, root, steps_of(run.calls), asked)


def _request(row: Row, run: Stored) -> Payload | None:
    if row["ranges"] is None:
        return None if row["request"] is None else Payload.of(row["request"])
    try:
        return assemble(row["ranges"], run.chunk_tables.get(row["chunk_table"], {}))
    except FormatError:
        return None
