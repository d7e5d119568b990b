"""A fork's changed results."""

import json
from collections.abc import Iterator

from reflight_otel.capture import codec
from reflight_otel.capture.policy import Delivery, Ended, Opened
from reflight_otel.replay.index import Index, Recorded
from reflight_otel.replay.options import Options
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.errors import ReflightError

_JSON_HEADERS = '[["content-type","application/json"]]'
_STREAMS = ("event-stream", "ndjson")


def check(index: Index, options: Options) -> None:
    if options.at is not None and not 0 <= options.at <= index.steps:
        raise ReflightError(f"cannot fork at step {options.at}: the run has {_steps(index)}")
    by_step = {call.step: call for call in index.calls}
    for step, text in options.results:
        if step not in by_step:
            inferred = 0 <= step < index.steps
            why = (
                "that tool did not run under a seam" if inferred else f"the run has {_steps(index)}"
            )
            raise ReflightError(f"cannot set the result of step {step}: {why}")
        if options.at is not None and step >= options.at:
            raise ReflightError(
                f"cannot set the result of step {step}: the fork is live from step {options.at}"
            )
        if problem := _problem(by_step[step], json.loads(text)):
            raise ReflightError(f"cannot set the result of step {step}: {problem}")


def _steps(index: Index) -> str:
    return f"steps 0 to {index.steps - 1}" if index.steps else "no steps"


def _problem(call: Recorded, value: object) -> str | None:
    if call.kind == Kind.CHECKPOINT:
        return "a checkpoint has none"
    if call.kind == Kind.INPUT and not isinstance(value, str):
        return "what a person types is a string"
    if call.kind == Kind.TOOL and call.chunks and not isinstance(value, list):
        return "that tool is a generator, so give an array of its items"
    if call.kind == Kind.LLM and not isinstance(value, dict):
        return "give the model's whole response body, as `show --step` prints it"
    if any(kind in (call.span.text(attr.HTTP_HEADERS) or "") for kind in _STREAMS):
        return "that answer was streamed"
    return None


def edited(call: Recorded, text: str) -> Iterator[Delivery]:
    value = json.loads(text)
    if call.kind in (Kind.LLM, Kind.HTTP):
        yield Opened({attr.HTTP_STATUS: 200, attr.HTTP_HEADERS: _JSON_HEADERS})
        yield json.dumps(value).encode()
        yield Ended()
    elif call.chunks:
        yield from (codec.encode(item).data + b"\n" for item in value)
        yield Ended()
    else:
        yield Ended(response=codec.encode(value).data, attributes={attr.TOOL_EDITED: 1})
