"""A recording as a typed run, with no store. schemas/sql/summarize.sql must agree with it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from reflight_otel.analysis.findings import apply_rules, evidence_of
from reflight_otel.analysis.readings import call_rows, reading_of
from reflight_otel.providers.prices import Prices
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind, RunStatus
from reflight_otel.schemas.run import Finding, Run, Verdict
from reflight_otel.schemas.span import Recording, Span
from reflight_otel.store.cells import Row, moment_of


def run_of(recording: Recording, prices: Prices | None = None) -> Run:
    """With its rule findings and verdict. Without `prices`, costs are those the spans carry."""
    rows = call_rows(recording, prices)
    evidence = evidence_of(recording, rows)
    findings = apply_rules(evidence)
    own = [span for span in recording.spans if span.run_id is not None]
    root = recording.root or Span(
        trace_id=min((span.trace_id for span in own), default=""),
        span_id="",
        name="",
        start_ns=min((span.start_ns for span in own), default=0),
    )
    end_ns = root.end_ns or max((span.end_ns or span.start_ns for span in own), default=0)
    ending, status = reading_of(root, {}), status_of(recording)
    models = [row for row in rows if row["kind"] == Kind.LLM]
    texts = [ending.get("result"), *(row["result"] for row in reversed(models))]
    withheld = next(filter(None, (span.text(attr.WITHHELD) for span in recording.spans)), None)
    reason = (
        root.text(attr.RUN_NO_REPLAY)
        or (withheld and f"it has no content: {withheld}")
        or _uncaught(rows)
    )
    return Run(
        run_id=recording.run_id,
        trace_id=root.trace_id,
        name=root.text(attr.RUN_NAME),
        agent=root.text(attr.RUN_AGENT),
        task=root.text(attr.RUN_TASK),
        status=status,
        verdict=verdict_of(status, findings),
        started_at=moment_of(root.start_ns),
        duration_ms=(end_ns - root.start_ns) / 1e6,
        llm_calls=len(models),
        tool_calls=sum(row["kind"] == Kind.TOOL for row in rows),
        input_tokens=_total(models, "input_tokens"),
        output_tokens=_total(models, "output_tokens"),
        cost_usd=_total(models, "cost_usd"),
        known_cost_usd=_known(models, "cost_usd"),
        final_text=next((text for text in texts if text is not None), None),
        forked_from=root.text(attr.RUN_FORKED_FROM),
        exit_status=root.integer(attr.RUN_EXIT_STATUS),
        error=ending["problem"],
        replayable=reason is None,
        no_replay_reason=reason,
        source=root.text(attr.RUN_SOURCE),
        batch_id=root.text(attr.RUN_BATCH),
        attempt=_whole_number(root.text(attr.RUN_ATTEMPT)),
        steps=tuple(evidence.steps),
        findings=findings,
        notes=_notes(own),
    )


def verdict_of(status: str, findings: Iterable[Finding]) -> Verdict:
    severities = {finding.severity for finding in findings}
    if status in (RunStatus.ERROR, RunStatus.KILLED) or "fail" in severities:
        return "fail"
    return "pass" if status == RunStatus.COMPLETED and not severities else "warn"


def status_of(recording: Recording) -> str:
    """Never `running`: only a store can tell that a writer lives."""
    if recording.root is None or recording.root.end_ns is None:
        return RunStatus.INCOMPLETE.value
    root = reading_of(recording.root, {})
    ended = Counter(span.part for span in recording.calls if span.end_ns is not None)
    parts = [root, *(reading_of(s, {}) for s in recording.spans if s.kind == Kind.PART)]
    sealed = {p["part"]: p["sealed_calls"] for p in parts if p.get("sealed_calls") is not None}
    is_whole = (
        all(ended[part] >= count for part, count in sealed.items())
        and all(part in sealed for part in root["sealed_parts"])
        and all(part.get("status") != RunStatus.INCOMPLETE for part in parts)
        and root["status"] in (RunStatus.COMPLETED, RunStatus.ERROR, RunStatus.KILLED)
    )
    return str(root["status"] if is_whole else RunStatus.INCOMPLETE)


def _total(models: Sequence[Row], field: str) -> Any:
    return (
        None if any(_is_billed(r) and r[field] is None for r in models) else _known(models, field)
    )


def _known(models: Sequence[Row], field: str) -> Any:
    values = [row[field] for row in models if row[field] is not None]
    return sum(values) if values else None


def _is_billed(row: Row) -> bool:
    """A refused request, or one that got no answer, has no usage to be unknown."""
    is_answered = row["http_status"] is not None and row["http_status"] < 400
    return row["end_ns"] is None or is_answered or row["input_tokens"] is not None


def _uncaught(rows: Sequence[Row]) -> str | None:
    names = sorted({row["call"] or "" for row in rows if row["is_uncaught"]})
    return (
        f"a replay would run these uncaught tools for real: {', '.join(names)}" if names else None
    )


def _whole_number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 19 else None


def _notes(spans: Sequence[Span]) -> tuple[str, ...]:
    bounds = sorted((span for span in spans if not span.is_call), key=lambda span: span.start_ns)
    said = (note for span in bounds for note in span.json(attr.RUN_NOTES, []))
    return tuple(dict.fromkeys(str(note) for note in said if note))
