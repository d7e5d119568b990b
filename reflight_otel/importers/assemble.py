"""Groups loose spans into runs."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from reflight_otel.schemas.span import Recording, Span


@dataclass(frozen=True, slots=True)
class Assembled:
    runs: tuple[Recording, ...]
    others: tuple[Span, ...]
    """The spans of the application and of other instrumentations."""


def assemble(spans: Iterable[Span]) -> Assembled:
    """Each span once, as the store has it: the first copy that ended, or else the first."""
    best: dict[tuple[str, str], Span] = {}
    for span in spans:
        held = best.setdefault((span.trace_id, span.span_id), span)
        if held.end_ns is None and span.end_ns is not None:
            best[span.trace_id, span.span_id] = span
    groups: dict[str | None, list[Span]] = defaultdict(list)
    for span in best.values():
        groups[span.run_id].append(span)
    runs = (Recording(key, tuple(group)) for key, group in groups.items() if key is not None)
    return Assembled(tuple(runs), tuple(groups.get(None, ())))
