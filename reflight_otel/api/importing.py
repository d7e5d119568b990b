"""Brings runs from elsewhere into the store."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal, TypeAlias

from reflight_otel.api.access import reading, writing
from reflight_otel.api.folding import Fold
from reflight_otel.api.lookup import stored_recording
from reflight_otel.api.pricing import Pricing
from reflight_otel.capture.redaction.redactor import Redactor
from reflight_otel.capture.seal import KEY_VARIABLE, key_from_environment
from reflight_otel.capture.verify import Verification, verify
from reflight_otel.exporters.journal import Journal
from reflight_otel.exporters.journal_files import find_writers
from reflight_otel.importers.assemble import Assembled, assemble
from reflight_otel.importers.foreign import run_id_of
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.run import Finding, RunSummary
from reflight_otel.schemas.span import Recording, Span
from reflight_otel.store import reads, traces, writes
from reflight_otel.store.database import Connection, transaction, translated

Action: TypeAlias = Literal["imported", "updated", "unchanged"]
_SOURCE: Final = "import"
_DAMAGED: Final = "damaged"


@dataclass(frozen=True, slots=True, kw_only=True)
class Imported:
    run: RunSummary
    """As the store now has it."""
    action: Action
    state: str
    """Of the stored run: `whole`, `incomplete`, `damaged`, `withheld` or `unsealed`."""
    problem: str | None
    no_replay: str | None
    """Why a replay would be refused."""
    notes: tuple[str, ...] = ()

    @property
    def run_id(self) -> str:
        return self.run.run_id


@dataclass(frozen=True, slots=True)
class _Plan:
    recording: Recording
    """What the store will hold."""
    action: Action
    verification: Verification
    new: Sequence[Span] = ()
    replaces: bool = False
    note: str | None = None


def journal_spans(spans: Iterable[Span], journal: Journal) -> None:
    """Pieces of any traces, in any order. The fold makes runs of them. Raises `OSError`."""
    redactor = Redactor.from_environment()
    for span in spans:
        # Ours were masked before they were sealed, and any change now would break the seal.
        journal.end(span if span.run_id is not None else redactor.mask_span(span))


def import_spans(spans: Iterable[Span], layout: Layout) -> list[Imported]:
    """Adds what the store lacks. A run that is whole, or was recorded here, never changes."""
    given = assemble(spans)
    with reading(layout) as connection:
        plans = _plans(connection, given)
        trace_ids = list(dict.fromkeys(span.trace_id for span in given.others))
        held = {(r["trace_id"], r["span_id"]) for r in traces.other_spans(connection, trace_ids)}
        converted = traces.known_runs(connection, list(map(run_id_of, trace_ids)))
    others = [span for span in given.others if (span.trace_id, span.span_id) not in held]
    _store(plans, others, layout)
    grown = {run_id_of(span.trace_id) for span in others}
    with reading(layout) as connection:
        adopted = traces.known_runs(connection, list(map(run_id_of, trace_ids)))
        for run_id in sorted(adopted - {plan.recording.run_id for plan in plans}):
            recording, _ = stored_recording(connection, run_id)
            known: Action = "updated" if run_id in grown else "unchanged"
            action: Action = known if run_id in converted else "imported"
            plans.append(_Plan(recording, action, _verify(recording)))
        ids = [plan.recording.run_id for plan in plans]
        runs = reads.summaries(connection, [("list_contains(?, run_id)", ids)]) if ids else []
    by_id = {run.run_id: run for run in runs}
    return [_report(plan, by_id[id_]) for plan, id_ in zip(plans, ids, strict=True) if id_ in by_id]


def _plans(connection: Connection, given: Assembled) -> list[_Plan]:
    known = traces.known_runs(connection, [run.run_id for run in given.runs])
    trace_ids = {span.trace_id for run in given.runs for span in run.spans}
    local = traces.local_spans(connection, trace_ids)
    plans = []
    for run in given.runs:
        stored = stored_recording(connection, run.run_id)[0] if run.run_id in known else None
        if stored:
            plans.append(_merge(stored, run, any(_key(span) in local for span in stored.spans)))
        elif spans := tuple(span for span in run.spans if _key(span) not in local):
            recording = Recording(run.run_id, spans)
            plans.append(_Plan(recording, "imported", _verify(recording), spans))
    return plans


def _merge(stored: Recording, given: Recording, is_local: bool) -> _Plan:
    before, held = _verify(stored), {_key(span): span for span in stored.spans}
    differs = any(_conflict(held.get(_key(span)), span) for span in given.spans)
    if is_local or before.state == "whole":
        differs = differs or any(_key(span) not in held for span in given.spans)
        note = "the copy given differs from the stored run, which was kept" if differs else None
        return _Plan(stored, "unchanged", before, note=note)
    if differs:
        for better in (given, *assemble((*given.spans, *stored.spans)).runs):
            if (after := _verify(better)).state == "whole":
                return _Plan(better, "updated", after, better.spans, replaces=True)
    (merged,) = assemble((*stored.spans, *given.spans)).runs
    new = [span for span in merged.spans if span is not held.get(_key(span))]
    return _Plan(merged, "updated" if new else "unchanged", _verify(merged), new)


def _conflict(held: Span | None, given: Span) -> bool:
    if held is None or held.end_ns is None or given.end_ns is None:
        return False

    def content(span: Span) -> object:
        sealed = (n for n in span.attributes if n.startswith(attr.PREFIX))
        kept = {n: span.text(n) for n in sealed if not n.startswith(attr.DERIVED_PREFIX)}
        return kept, span.payloads

    return content(held) != content(given)


def _key(span: Span) -> tuple[str, str]:
    return span.trace_id, span.span_id


def _verify(recording: Recording) -> Verification:
    is_converted = recording.root is not None and attr.RUN_SOURCE in recording.root.attributes
    return verify(recording, None if is_converted else key_from_environment())


def _store(plans: Sequence[_Plan], others: Sequence[Span], layout: Layout) -> None:
    changed = [plan for plan in plans if plan.action != "unchanged"]
    spans = [*(span for plan in changed for span in _in_order(plan.new)), *others]
    findings = [_finding(plan) for plan in changed if plan.verification.label == _DAMAGED]
    if not spans:
        return
    with translated(layout.root):
        layout.create()
    if not findings and all(plan.action == "imported" for plan in changed):
        _journal(spans, layout)  # This much works while a SQL shell holds the database.
        return
    with writing(layout) as connection:
        _journal(spans, layout)
        with transaction(connection):
            traces.forget_spans(connection, [p.recording.run_id for p in changed if p.replaces])
            traces.forget_findings(connection, [p.recording.run_id for p in changed], _SOURCE)
            if findings:
                writes.add_findings(connection, findings)
        for writer in Fold(connection, Pricing(layout)).journals(find_writers(layout)):
            writer.delete_finished()


def _in_order(spans: Sequence[Span]) -> list[Span]:
    """As they were recorded, so that each request extends the chunks of the one before."""
    return sorted(spans, key=lambda span: (not span.is_call, span.start_ns))


def _journal(spans: Sequence[Span], layout: Layout) -> None:
    """Written aside and moved in when whole, so that a full disk leaves nothing behind."""
    with (
        translated(layout.journals),
        tempfile.TemporaryDirectory(prefix="import-", dir=layout.root) as folder,
    ):
        aside = Layout(Path(folder))
        journal = Journal(aside, local=False)
        try:
            journal_spans(spans, journal)
        finally:
            journal.close()
        for writer in find_writers(aside):
            for segment in writer.segments:
                segment.path.rename(layout.journals / segment.path.name)


def _finding(plan: _Plan) -> Finding:
    return Finding(
        run_id=plan.recording.run_id,
        step=None,
        label=_DAMAGED,
        severity="warn",
        fingerprint=_DAMAGED,
        detail=plan.verification.problem or "",
        source=_SOURCE,
    )


def _report(plan: _Plan, run: RunSummary) -> Imported:
    root = plan.recording.root
    said = root.json(attr.RUN_NOTES, []) if root and attr.RUN_SOURCE in root.attributes else []
    return Imported(
        run=run,
        action=plan.action,
        state=plan.verification.label,
        problem=plan.verification.problem,
        no_replay=_why_no_replay(plan, run),
        notes=tuple(str(note) for note in (plan.note, *said) if note),
    )


def _why_no_replay(plan: _Plan, run: RunSummary) -> str | None:
    if plan.verification.state == _DAMAGED:
        return plan.verification.problem
    if (
        not run.no_replay_reason
        and key_from_environment()
        and plan.verification.signature != "valid"
    ):
        return f"a converted run has no signature, and {KEY_VARIABLE} is set, which requires one"
    return run.no_replay_reason
