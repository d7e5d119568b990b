"""Finds the calls in another instrumentation's trace, each of them once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from reflight_otel.importers.dialects import openinference, openllmetry
from reflight_otel.providers import semconv
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.span import Attributes, Span

OPERATION: Final = "gen_ai.operation.name"
TOOL_NAME: Final = "gen_ai.tool.name"
_DIALECTS: Final = (openinference.translate, openllmetry.translate)
_MODEL_CALLS: Final = ("chat", "text_completion", "generate_content", "embeddings")
_OF_CONTENT: Final = ("gen_ai.prompt", "gen_ai.completion")
_CLOCK_SLACK_NS: Final = 1_000_000


@dataclass(frozen=True, slots=True)
class Seen:
    span: Span
    said: Attributes
    """Its attributes, in the GenAI conventions."""
    kind: Kind | None
    """`llm`, `tool`, `run` for an agent, or None."""

    @property
    def end_ns(self) -> int:
        return self.span.end_ns or self.span.start_ns

    @property
    def tool_name(self) -> str:
        return str(self.said.get(TOOL_NAME) or self.span.name.removeprefix("execute_tool "))

    @property
    def has_usage(self) -> bool:
        return semconv.response_in(self.said).usage.input_tokens is not None


def read(span: Span) -> Seen:
    said = {
        name: value
        for name, value in span.attributes.items()
        if name.startswith(("gen_ai.", "server.", "error.")) and not name.startswith(_OF_CONTENT)
    }
    for translate in _DIALECTS:
        said = translate(span.attributes) | said
    operation = said.get(OPERATION)
    if operation in _MODEL_CALLS or (operation is None and semconv.REQUEST_MODEL in said):
        return Seen(span, said, Kind.LLM)
    kinds = {"execute_tool": Kind.TOOL, "invoke_agent": Kind.RUN}
    return Seen(span, said, kinds.get(str(operation)))


def ancestors(seen: Seen, trace: Mapping[str, Seen]) -> Iterator[Seen]:
    """Nearest first. A file can give spans that are each other's parents."""
    met = {seen.span.span_id}
    while (parent := trace.get(seen.span.parent_span_id or "")) and parent.span.span_id not in met:
        met.add(parent.span.span_id)
        yield (seen := parent)


def distinct_calls(trace: Mapping[str, Seen], ours: Sequence[Span]) -> list[Seen]:
    """By start. `ours` has the calls that this recorder saw in the trace, or linked to it."""
    calls = [seen for seen in trace.values() if seen.kind in (Kind.LLM, Kind.TOOL)]
    repeats = _repeats(calls, trace)
    answers: set[object] = set()
    distinct: list[Seen] = []
    for seen in sorted(calls, key=lambda s: (s.span.start_ns, s.span.span_id)):
        if seen.span.span_id in repeats or any(_is_same_call(seen, own) for own in ours):
            continue
        # Two instrumentations side by side. Some servers give every answer the same id.
        answer = seen.said.get(semconv.RESPONSE_ID)
        if answer in answers and any(
            held.said.get(semconv.RESPONSE_ID) == answer and held.end_ns > seen.span.start_ns
            for held in distinct
        ):
            continue
        answers.update([answer] if answer else [])
        distinct.append(seen)
    return distinct


def _repeats(calls: Sequence[Seen], trace: Mapping[str, Seen]) -> set[str]:
    """A call around others like it repeats them, unless it alone knows the usage."""
    repeats = set()
    for inner in calls:
        around = next((a for a in ancestors(inner, trace) if a.kind is not None), None)
        if around is None or around.kind != inner.kind:
            continue
        if inner.kind == Kind.LLM and around.has_usage and not inner.has_usage:
            repeats.add(inner.span.span_id)
        elif inner.kind == Kind.LLM or around.tool_name == inner.tool_name:
            repeats.add(around.span.span_id)
    return repeats


def _is_same_call(seen: Seen, own: Span) -> bool:
    """Theirs wraps the SDK, and ours lies under it, so ours starts while theirs is open."""
    start, end = seen.span.start_ns - _CLOCK_SLACK_NS, seen.end_ns + _CLOCK_SLACK_NS
    if own.kind != seen.kind or not start <= own.start_ns <= end:
        return False
    if seen.kind == Kind.TOOL:
        return own.text(attr.CALL) == seen.tool_name
    answers = seen.said.get(semconv.RESPONSE_ID), own.attributes.get(semconv.RESPONSE_ID)
    return not all(answers) or answers[0] == answers[1]
