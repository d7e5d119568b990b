"""Tells what is new in each request from the history that it repeats."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final, NamedTuple

from reflight_otel.providers.calls import api_of, request_of
from reflight_otel.providers.repeats import Requests
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.messages import Message, ModelRequest, ModelResponse, ToolRequest
from reflight_otel.schemas.payload import shared_prefix
from reflight_otel.schemas.span import Span

LOOK_BACK: Final = 16
"""How many model calls back a conversation is followed, past those of other agents."""


class Turn(NamedTuple):
    request: ModelRequest
    """For its tools and parameters."""
    instructions: list[Message]
    has_new_instructions: bool
    repeated: int
    """How many messages, after the instructions, are the first ones of the step `continues`."""
    continues: int | None
    new: list[Message]


class _Earlier(NamedTuple):
    step: int
    instructions: list[Message]
    entries: list[Any]
    answers: list[object]


class History:
    """Takes one run's model calls in order."""

    def __init__(self) -> None:
        self._requests = Requests()
        self._recent: deque[_Earlier] = deque(maxlen=LOOK_BACK)

    def add(self, step: int, span: Span, response: ModelResponse) -> Callable[[], Turn]:
        """Gives the turn when asked, since a call that is only looked back on needs none."""
        request, instructions, entries, read = self._read(span)
        counts = [shared_prefix(earlier.entries, entries) for earlier in self._recent]
        repeated = max(counts, default=0)
        continues = self._recent[counts.index(repeated)].step if repeated else None
        is_new = all(earlier.instructions != instructions for earlier in self._recent)
        answers = list(map(_essence, response.choices))
        self._recent.appendleft(_Earlier(step, instructions, entries, answers))
        return lambda: Turn(
            request, instructions, is_new, repeated, continues, list(map(read, entries[repeated:]))
        )

    def is_echo(self, message: Message) -> bool:
        """Whether it only hands an earlier answer back to the model."""
        essence = _essence(message)
        answers = (answer for earlier in list(self._recent)[1:] for answer in earlier.answers)
        return message.role == "assistant" and essence in answers

    def _read(
        self, span: Span
    ) -> tuple[ModelRequest, list[Message], list[Any], Callable[[Any], Message]]:
        api, instructions = api_of(span), list[Message]()
        read: Callable[[Any], Message]
        if api and attr.REQUEST in span.payloads:
            document, entries, _ = self._requests.read(api, span.payloads[attr.REQUEST])
            request, read = api.read_request("", document), api.reader.message
            if parts := api.reader.system(document):
                instructions.append(Message("system", parts))
        else:
            request = request_of(span)
            entries, read = list(request.messages), lambda message: message
        # These are set apart so that a clock in the prompt does not make the whole history new.
        start = 0
        while start < len(entries) and (message := read(entries[start])).role == "system":
            instructions.append(message)
            start += 1
        return replace(request, messages=()), instructions, entries[start:], read


def _essence(message: Message) -> object:
    calls = [(p.name, p.arguments) for p in message.parts if isinstance(p, ToolRequest)]
    return message.text, calls
