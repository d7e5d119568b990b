"""Pairs the model's requests for tools with the calls that answer them.

A request that the program answers without any seam seeing a call gets a span of its own, inferred
from the conversation, so that a replay knows that it would run the real thing.
"""

import re
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, TypeAlias

from reflight_otel.capture import codec
from reflight_otel.capture.policy import Ended
from reflight_otel.capture.scope import Scope
from reflight_otel.instrument.watches import Watch
from reflight_otel.providers.apis import Api
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Capture, Kind
from reflight_otel.schemas.messages import ToolDefinition, ToolResult
from reflight_otel.schemas.values import read_plain

_SIGNS_OF_A_REQUEST = (b"_call", b"tool_use", b"functionCall")
_MOST_OPEN = 2000
_REFUSAL = re.compile(
    r"(?i)error|exception|unknown|invalid|unexpected|missing|fail|no such|not (found|a |avail|supp)"
)

Watcher: TypeAlias = Callable[[Scope, Collection[str]], Mapping[str, Watch]]


@dataclass(eq=False, slots=True)
class Answer:
    """A model's response, which may still be arriving. It is parsed only when that is needed."""

    api: Api
    within: str | None
    tools: Mapping[str, ToolDefinition]
    watches: Mapping[str, Watch]
    forced: str | None
    lane: str
    chunks: list[bytes] = field(default_factory=list)
    over: bool = False
    chunks_read: int = 0
    requests: list["Requested"] = field(default_factory=list)

    @property
    def watched(self) -> list[str]:
        return [name for name in self.tools if self.watches[name].ready]


@dataclass(eq=False, slots=True)
class Requested:
    id: str | None
    name: str
    arguments: Any
    watch: Watch
    declared: ToolDefinition | None
    forced: bool
    within: str | None
    lane: str
    """The thread or task that the model was called in."""
    calls: int = 0
    """How many calls have been taken for its answer."""
    settled: bool = False
    """One of them had its id or its arguments."""
    by_id: bool = False

    @property
    def parameters(self) -> frozenset[str]:
        schema = self.declared.parameters if self.declared else None
        properties = schema.get("properties") if schema else None
        return frozenset(properties if isinstance(properties, dict) else ())


class ToolRequests:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._answers: list[Answer] = []
        self._open: list[Requested] = []
        self._known: dict[str, Watch] = {}
        self._caught: set[str] = set()
        self._answered: set[tuple[str, frozenset[str]]] = set()
        self._tools: dict[str, ToolDefinition] = {}

    def model_call(self, scope: Scope, api: Api, document: Any, watch: Watcher) -> Answer:
        """Take in a request to a model: the results that it reports, and the tools it offers."""
        tools = {tool.name: tool for tool in api.declared_tools(document)}
        found = watch(scope, tools) if tools else {}
        with self._lock:
            self._read_answers()
            if self._open:
                for result in api.latest_tool_results(document):
                    self._reported(scope, result)
            # A request that continues a conversation on the server need not repeat its tools.
            self._known.update(found)
            self._tools.update(tools)
            forced = api.forced_tool(document) if tools else None
            answer = Answer(api, scope.within, tools, found, forced, scope.lane.path)
            self._answers.append(answer)
        return answer

    def offers(self, name: str) -> bool:
        """Whether the model has been told of this tool in this run."""
        return name in self._tools

    def _read_answers(self) -> None:
        for answer in list(self._answers):
            if answer.over:
                self._answers.remove(answer)
            chunks = list(answer.chunks)
            if len(chunks) > answer.chunks_read:
                answer.chunks_read, body = len(chunks), b"".join(chunks)
                if any(sign in body for sign in _SIGNS_OF_A_REQUEST):
                    self._take_requests(answer, body)
        del self._open[:-_MOST_OPEN]

    def _take_requests(self, answer: Answer, body: bytes) -> None:
        for position, found in enumerate(answer.api.read_response(body, "").tool_requests):
            if position < len(answer.requests):  # More of a stream has arrived.
                known = answer.requests[position]
                known.id, known.name, known.arguments = found.id, found.name, found.arguments
                continue
            request = Requested(
                found.id,
                found.name,
                found.arguments,
                self._known.get(found.name, Watch(False)),
                self._tools.get(found.name),
                found.name == answer.forced,
                answer.within,
                answer.lane,
            )
            answer.requests.append(request)
            self._open.append(request)

    def claim(
        self, scope: Scope, name: str, arguments: Any, capture: str, call_id: str | None = None
    ) -> Requested | None:
        """The request that a call answers, if any."""
        with self._lock:
            self._read_answers()
            if not self._open:
                return None
            request, sure = self._find(scope.lane.path, name, arguments, capture, call_id)
            if request:
                request.calls += 1
                request.settled |= sure
                request.by_id |= bool(call_id) and call_id == request.id
                self._caught.add(request.name)
                if len(self._answered) < _MOST_OPEN:
                    self._answered.add((request.name, frozenset(_leaves(request.arguments))))
            return request

    def _find(
        self, lane: str, name: str, arguments: Any, capture: str, call_id: str | None
    ) -> tuple[Requested | None, bool]:
        newest_first = self._open[::-1]
        if by_id := next((r for r in newest_first if call_id and r.id == call_id), None):
            return by_id, True
        given = _leaves(read_plain(codec.encode(arguments, for_matching=True).data))
        named = [request for request in self._open if request.name == name]
        named.sort(key=lambda request: _distance(lane, request.lane))
        # The request with the most in common first, so that parallel calls each find their own.
        fitting = [r for r in named if _leaves(r.arguments) <= given]
        fitting.sort(key=lambda r: (r.settled, -len(_leaves(r.arguments))))
        if fitting and not fitting[0].settled:
            return fitting[0], True
        # The program may have converted the arguments. To take a stray call for the answer is
        # harmless; to miss the answer would run it for real at replay.
        if waiting := sorted((r for r in named if not r.settled), key=lambda r: r.calls):
            return waiting[0], False
        if named:
            return (fitting or named)[0], True  # The program tries again, or does more besides.
        if capture in (Capture.NAMED, Capture.DECORATOR):
            for request in self._open:
                wanted = _leaves(request.arguments)
                alike = wanted <= given if wanted else given <= {request.name.casefold()}
                if alike and not (request.calls or request.watch.ready):
                    return request, True  # The function goes by another name with the model.
        return None, False

    def _reported(self, scope: Scope, result: ToolResult) -> None:
        def is_its_request(request: Requested) -> bool:
            if result.id and request.id:
                return result.id == request.id
            return result.name in (None, request.name)

        if request := next(filter(is_its_request, self._open), None):
            self._open.remove(request)
            if not (request.calls or self._take_back_call(request)):
                _infer(scope, request, result, did_not_run=self._did_not_run(request, result))

    def _take_back_call(self, request: Requested) -> bool:
        """Its call may have been taken for the answer to an equal request, which is still open."""
        for twin in self._open:
            equal = (twin.name, twin.arguments) == (request.name, request.arguments)
            if equal and twin.calls and not twin.by_id:
                twin.calls -= 1
                twin.settled &= twin.calls > 0
                return True
        return False

    def _did_not_run(self, request: Requested, result: ToolResult) -> bool:
        """Only on evidence, since a replay would run whatever else did the work."""
        watch = request.watch
        if watch.ready and watch.certain:
            return True
        if (request.name, frozenset(_leaves(request.arguments))) in self._answered:
            return True  # The program's own cache answered a repeat.
        unparsed = isinstance(request.arguments, str)
        unfit = (
            unparsed or watch.rejects(request.arguments) if watch.ready else not request.declared
        )
        return unfit and (result.is_error or _REFUSAL.search(str(result.content)[:300]) is not None)

    def disown(self) -> None:
        """In a forked child, which may run a requested tool but will not report on it."""
        self._lock = threading.RLock()
        self._read_answers()
        for request in self._open:
            request.declared = None

    def finish(self, scope: Scope) -> None:
        """The run is over. A request that was never reported on may yet have been carried out."""
        with self._lock:
            self._read_answers()
            left, self._open = self._open, []
        for request in left:
            # A forced tool with no function is the usual way to ask for structured output.
            for_output = request.forced and not request.watch.rivals
            watch = request.watch
            proven = watch.certain or request.name in self._caught
            watched = watch.ready and (proven or not watch.rejects(request.arguments))
            if request.declared and not (request.calls or watched or for_output):
                _infer(scope, request, None, did_not_run=False)


def _distance(lane: str, other: str) -> tuple[int, bool]:
    """Least for the same thread or task, and then for those with most ancestors in common."""
    same = map(str.__eq__, lane.split("."), other.split("."))
    return -sum(takewhile(bool, same)), lane != other


def _leaves(value: Any) -> set[str]:
    """The scalars in a JSON value, blind to the conversions that programs commonly make."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return set().union(*map(_leaves, items))
    return set() if value is None else {str(value).strip().casefold().removesuffix(".0")}


def _infer(
    scope: Scope, request: Requested, result: ToolResult | None, *, did_not_run: bool
) -> None:
    attributes = {
        attr.TOOL_CAPTURE: (Capture.NOT_RUN if did_not_run else Capture.INFERRED).value,
        attr.TOOL_CALL_ID: request.id or "",
    }
    call = scope.call(Kind.TOOL, request.name, codec.encode(request.arguments).data, attributes)
    ended = Ended(
        response=codec.encode(result.content).data if result else b"",
        attributes={attr.TOOL_IS_ERROR: 1} if result and result.is_error else {},
    )
    scope.policy.infer(replace(call, within=request.within, site=None), ended)
    if not (did_not_run or request.within or scope.policy.serving):
        scope.policy.note(_advice(request))


def _advice(request: Requested) -> str:
    name, watch = request.name, request.watch
    if watch.rivals:
        why = f"several functions have that name ({', '.join(watch.rivals)})"
    elif watch.ready:
        why = "the function of that name was not called for it in this process"
    else:
        why = "no function of that name was found in your code"
    return (
        f"tool {name} was not caught: {why}. This run will replay only with --allow-tool {name}, "
        f"which runs it for real. To catch it, record with --tool {name}=module:function "
        "(or REFLIGHT_TOOLS), or decorate it with @reflight_otel.tool."
    )
