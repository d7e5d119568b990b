"""The wording of divergences."""

import re
import sys
from dataclasses import dataclass
from typing import Any

from reflight_otel.capture.policy import Call
from reflight_otel.replay.index import Recorded
from reflight_otel.replay.matching import Matcher
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.difference import ABSENT, Difference, first_difference
from reflight_otel.schemas.errors import ReplayDivergence
from reflight_otel.schemas.payload import shared_prefix
from reflight_otel.schemas.span import Attributes
from reflight_otel.schemas.values import untag

_CANDIDATES_COMPARED = 50
_MADE_UP = re.compile(r"[0-9a-f]{8}-[0-9a-f-]{27}|[0-9a-f]{16,}|\d\d:\d\d:\d\d\.\d+")


@dataclass(frozen=True, slots=True, kw_only=True)
class Divergence:
    reason: str
    step: int | None = None
    site: str | None = None
    field: str | None = None
    """The path of the first field that differs, if it is a request that changed."""
    change: str | None = None
    """That field, with both values."""
    end_of_recording: bool = False
    """Nothing differs: the program has gone on from where an incomplete recording stops."""
    other_ending: bool = False
    """Every call matched, and only the exit status differs."""

    def __str__(self) -> str:
        where = "" if self.step is None else f" at step {self.step}"
        where += f" ({self.site})" if self.site else ""
        verb = "stopped" if self.end_of_recording else "diverged"
        return f"replay {verb}{where}: {self.reason}" + (
            f"\n  {self.change}" if self.change else ""
        )

    def error(self) -> ReplayDivergence:
        kind = PoolDivergence if _is_pool_worker() else ReplayDivergence
        return kind(str(self), self.step, self.site)


class PoolDivergence(ReplayDivergence, Exception):
    """A pool's worker hands back only an `Exception`. It dies of any other, and the pool hangs."""


def _is_pool_worker() -> bool:
    library = sys.modules.get("multiprocessing")
    return library is not None and "PoolWorker" in library.current_process().name


def _named(kind: str, name: str, attributes: Attributes) -> str:
    if kind == Kind.LLM:
        return f"the call to {attributes.get(attr.MODEL) or name}"
    words = {
        Kind.TOOL: "the call to tool",
        Kind.CHECKPOINT: "checkpoint",
        Kind.INPUT: "the call to",
    }
    return f"{words.get(Kind(kind), 'the request') if kind in tuple(Kind) else kind} {name}"


def named(call: Call | Recorded) -> str:
    attributes = call.attributes if isinstance(call, Call) else call.span.attributes
    return _named(call.kind, call.name, attributes)


def _as_recorded(call: Recorded) -> str:
    site = call.span.text(attr.SITE)
    return named(call) + (f" (recorded at {site})" if site else "")


def mismatch(call: Call, matcher: Matcher, steps: int) -> Divergence:
    """Why no recorded call answers this one."""
    unused = [recorded for recorded in matcher.unused() if recorded.within == call.within]
    if not unused:
        again = matcher.again(call)
        repeat = f"; it repeats step {again.step}" if again else ""
        reason = f"{named(call)} is one more than the recording holds{repeat}"
        return Divergence(reason=reason, step=steps, site=call.site)
    expected = _nearest(call, unused)
    if (expected.kind, expected.name) != (call.kind, call.name):
        reason = f"the program made {named(call)}, where the recording has {named(expected)}"
        if call.kind == expected.kind == Kind.LLM:
            reason += f" ({expected.name} → {call.name})"
        return Divergence(reason=reason, step=expected.step, site=call.site)
    difference = _difference(expected, call, matcher)
    what = {Kind.TOOL: "the arguments of {} differ", Kind.CHECKPOINT: "the state at {} differs"}
    return Divergence(
        reason=what.get(call.kind, "{} differs").format(named(call))
        + " from the recording"
        + _hint(difference),
        step=expected.step,
        site=call.site,
        field=difference.path,
        change=str(difference),
    )


def _hint(difference: Difference) -> str:
    texts = (difference.before, difference.after)
    if (
        all(isinstance(text, str) for text in texts)
        and len({_MADE_UP.sub("", t) for t in texts}) == 1
    ):
        return (
            ", only in ids or times. If a library makes those up, record with --package NAME; "
            "or ignore the field with --volatile"
        )
    return ""


def _nearest(call: Call, unused: list[Recorded]) -> Recorded:
    """The lane's next call; or, where lanes say nothing, the likest of those under way together."""
    if own := next((recorded for recorded in unused if recorded.lane == call.lane.path), None):
        return own
    alike = [r for r in unused[:_CANDIDATES_COMPARED] if (r.kind, r.name) == (call.kind, call.name)]
    firsts = {recorded.lane: recorded for recorded in reversed(alike)}.values()

    def likeness(recorded: Recorded) -> tuple[int, int]:
        body = recorded.span.data(attr.REQUEST)
        shared = shared_prefix(body, call.body) + shared_prefix(body[::-1], call.body[::-1])
        return shared, -recorded.step

    return max(firsts, key=likeness, default=unused[0])


def _difference(expected: Recorded, call: Call, matcher: Matcher) -> Difference:
    before, after = matcher.document(expected), matcher.document(call)
    views: list[tuple[Any, Any]] = [(before, after)]
    if call.kind not in (Kind.LLM, Kind.HTTP):
        views.insert(0, (untag(before), untag(after)))  # Tags show only if nothing else differs.
    for left, right in views:
        if found := first_difference(left, right):
            return found
    models = (each.get(attr.MODEL, ABSENT) for each in (expected.span.attributes, call.attributes))
    return Difference("model", *models)


def never_came(awaited: Recorded, waiting: Recorded, site: str | None, taken: bool) -> Divergence:
    if taken:
        reason = f"the program stopped reading the answer to {_as_recorded(awaited)}"
    else:
        reason = f"the program did not make {_as_recorded(awaited)}"
    reason += (
        f", which the recording has before the answer to step {waiting.step}, {named(waiting)}"
    )
    return Divergence(reason=reason, step=awaited.step, site=site)


def left_over(unused: list[Recorded], crash: str | None) -> Divergence:
    first, more = unused[0], len(unused) - 1
    reason = f"the program ended without making {named(first)}"
    reason += f", or {more} more recorded call{'s' * (more > 1)}" if more else ""
    reason += f". It raised {crash}" if crash else ""
    return Divergence(reason=reason, step=first.step, site=first.span.text(attr.SITE))
