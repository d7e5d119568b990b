"""Checks a run against its seal, and names the first thing that is wrong."""

import hmac
from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise

from reflight_otel.capture import seal
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind, RunStatus
from reflight_otel.schemas.span import Recording, Span


class State(StrEnum):
    WHOLE = "whole"
    INCOMPLETE = "incomplete"
    """What is there is as it was recorded, but the run never reached its seal."""
    DAMAGED = "damaged"
    UNSEALED = "unsealed"
    """Nothing says what it should hold."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Verification:
    state: State
    problem: str | None = None
    step: int | None = None
    """The step that `problem` is about, if that is a call that is still there."""
    signature: str = "none"
    """`valid`, `bad`, `missing`, `unchecked` (signed, but not verified) or `none`."""
    withheld: bool = False
    """Content was left out on purpose. That refuses whatever damage does, but is no fault."""

    @property
    def label(self) -> str:
        """The state, as users are told it."""
        return "withheld" if self.withheld else self.state.value


class _Damage(Exception):
    def __init__(self, problem: str, span: Span | None = None, signature: str = "") -> None:
        self.problem, self.span, self.signature = problem, span, signature


def verify(recording: Recording, key: bytes | None = None) -> Verification:
    """With a key, a run that it did not sign is damaged."""
    check = _Check(recording)
    signed = "unchecked" if any(attr.SEAL_HMAC in s.attributes for s in check.spans) else "none"
    if bare := next((span for span in check.spans if span.text(attr.WITHHELD)), None):
        return Verification(
            state=State.DAMAGED,
            problem=f"{check.named(bare)} has no content: {bare.text(attr.WITHHELD)}",
            step=check.steps.get(bare.span_id),
            signature=signed,
            withheld=True,
        )
    try:
        state, problem = check.content()
        if key:
            check.signatures(key)
    except _Damage as damage:
        return Verification(
            state=State.DAMAGED,
            problem=damage.problem,
            step=check.steps.get(damage.span.span_id) if damage.span else None,
            signature=damage.signature or signed,
        )
    return Verification(state=state, problem=problem, signature="valid" if key else signed)


class _Check:
    def __init__(self, recording: Recording) -> None:
        self.root = recording.root
        others = (s for s in recording.spans if s.run_id is not None and not s.is_call)
        self.spans = [*recording.calls, *others]
        self.steps = {span.span_id: step for step, span in enumerate(recording.calls)}
        self._hasher = seal.Hasher()
        self._gaps: list[str] = []
        self._under_root: set[str] = set()

    def named(self, span: Span) -> str:
        if span.span_id in self.steps:
            what = f"{span.kind} {span.text(attr.CALL)}"[:80]
            return f"step {self.steps[span.span_id]} ({what}, span {span.span_id})"
        return f"the {'root' if span.kind == Kind.RUN else 'process'} span {span.span_id}"

    def content(self) -> tuple[State, str | None]:
        if not any(attr.SEAL_LINK in span.attributes or span.end_ns is None for span in self.spans):
            for span in self.spans:
                self._payloads(span, sealed=False)
            return State.UNSEALED, "it has no seal, so a change to it cannot be told"
        parts: dict[str, list[Span]] = defaultdict(list)
        for span in self.spans:
            parts[span.part].append(span)
        ends = {name: self._part(name, spans) for name, spans in parts.items()}
        if not ends.get(attr.ROOT_PART) or self.root is None:
            calls = f"after step {len(self.steps) - 1}" if self.steps else "before any call"
            return State.INCOMPLETE, (
                f"its tail is missing: it stops {calls}, with no seal. It is still running, "
                "its process was killed, or its root span was lost"
            )
        self._listed_parts(self.root, ends)
        listed = self.root.json(attr.RUN_PARTS, {})
        self._under_root = {
            name for name, link in ends.items() if link and link == listed.get(name)
        }
        if self.root.text(attr.RUN_STATUS) == RunStatus.INCOMPLETE:
            self._gaps.append("its recorder could not keep everything")
        elif stray := next((span for span in self.spans if span.end_ns is None), None):
            raise _Damage(f"{self.named(stray)} was added: the seal does not list it", stray)
        return (State.INCOMPLETE, self._gaps[0]) if self._gaps else (State.WHOLE, None)

    def _part(self, name: str, spans: list[Span]) -> str | None:
        """The part's last link, or None if it never sealed."""
        previous, expected, last = "", 0, None
        for span in sorted(spans, key=lambda s: s.integer(attr.SEAL_INDEX) or 0):
            index = span.integer(attr.SEAL_INDEX)
            if span.end_ns is None and attr.SEAL_LINK not in span.attributes:
                self._payloads(span, sealed=False)
                continue
            if index is None or span.end_ns is None or attr.SEAL_LINK not in span.attributes:
                raise _Damage(f"{self.named(span)} was added, or has lost its seal", span)
            if index < expected or (last and not last.is_call):
                raise _Damage(f"{self.named(span)} is there twice, or was added", span)
            if index > expected:
                previous = self._after_gap(span, last, expected, index)
            self._payloads(span, sealed=True)
            previous = seal.link(previous, span.span_id, span.attributes)
            if previous != span.text(attr.SEAL_LINK):
                problem = "was edited or moved: its attributes do not match its seal"
                raise _Damage(f"{self.named(span)} {problem}", span)
            expected, last = index + 1, span
        self._order([span for span in spans if span.is_call])
        return previous if last and not last.is_call else None

    def _after_gap(self, span: Span, last: Span | None, expected: int, index: int) -> str:
        """The link before `span`, if the recorder itself reported the gap."""
        count = index - expected
        what = f"{count} spans are" if count > 1 else "1 span is"
        where = f"after {self.named(last)}" if last else f"before {self.named(span)}"
        first, _, link = (span.text(seal.SEAL_LOST) or "").partition(":")
        if first.isdecimal() and len(first) < 18 and int(first) <= expected:
            self._gaps.append(f"{what} missing {where}: the recorder could not write there")
            return link
        if span.is_call:
            raise _Damage(f"{what} missing {where}{self._first_absent(span)}")
        tail = f"its tail is missing: {what} missing {where}{self._first_absent(span)}"
        raise _Damage(f"{tail}; the seal counts {index}")

    def _first_absent(self, span: Span) -> str:
        """Steps are numbered by what is left, so this gives the number that it had."""
        present = {s.integer(attr.SEQ) for s in self.spans if s.part == span.part}
        first = next(seq for seq in range(len(present) + 1) if seq not in present)
        if len({s.part for s in self.spans if s.is_call} | {span.part}) > 1:
            return f", from call {first} of process {span.part}"
        return f", from what was recorded as step {first}"

    def _payloads(self, span: Span, *, sealed: bool) -> None:
        hashed = (n.split(".")[1] for n in span.attributes if n.endswith(".sha256"))
        for name in dict.fromkeys((*span.payloads, *hashed)):
            digest, payload = span.text(attr.sha256_of(name)), span.payloads.get(name)
            if digest is None and (payload is None or not sealed):
                continue
            if payload is None:
                problem = f"was cut: its {name} is missing"
            elif self._hasher.sha256(payload) != digest:
                problem = f"was cut or edited: its {name} ({payload.size:,} bytes) has another hash"
            else:
                continue
            raise _Damage(f"{self.named(span)} {problem}", span)

    def _order(self, calls: list[Span]) -> None:
        """Steps go by start times, which backends round, so the seal has only their order."""
        for first, second in pairwise(calls):
            if (first.integer(attr.SEQ) or 0) > (second.integer(attr.SEQ) or 0):
                problem = f"was reordered: it was recorded after {self.named(second)}"
                raise _Damage(f"{self.named(first)} {problem}", first)

    def _listed_parts(self, root: Span, ends: dict[str, str | None]) -> None:
        listed = root.json(attr.RUN_PARTS, {})
        admitted = root.text(attr.RUN_STATUS) == RunStatus.INCOMPLETE
        for name in sorted(ends.keys() - listed.keys() - {attr.ROOT_PART}):
            raise _Damage(f"the spans of process {name} were added: the seal does not list it")
        for name, link in listed.items():
            if link is None or (admitted and not ends.get(name)):
                self._gaps.append(f"process {name} did not end before the run did, or was killed")
            elif not ends.get(name):
                lost = "the tail of process" if name in ends else "every span of process"
                raise _Damage(f"{lost} {name} is missing")
            elif ends[name] != link:
                raise _Damage(f"the spans of process {name} are not those that the root sealed")

    def signatures(self, key: bytes) -> None:
        if not any(attr.SEAL_HMAC in span.attributes for span in self.spans):
            problem = f"it has no signature, and {seal.KEY_VARIABLE} is set, which requires one"
            raise _Damage(problem, signature="missing")
        for span in self.spans:
            link = span.text(attr.SEAL_LINK) or seal.link(
                seal.STARTED, span.span_id, span.attributes
            )
            if (found := span.text(attr.SEAL_HMAC)) is None:
                if span.part in self._under_root and span.end_ns is not None:
                    continue  # A child without the key: the root's signature covers its links.
                raise _Damage(f"{self.named(span)} has no signature", span, "missing")
            if not hmac.compare_digest(
                found.encode(errors="replace"), seal.signature(key, link).encode()
            ):
                problem = (
                    f"has a bad signature: it was changed, or {seal.KEY_VARIABLE} is another key"
                )
                raise _Damage(f"{self.named(span)} {problem}", span, "bad")
