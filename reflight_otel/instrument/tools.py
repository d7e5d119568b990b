"""One tool call, whichever seam caught it."""

from collections.abc import AsyncGenerator, Callable, Generator
from dataclasses import dataclass
from typing import Any

from reflight_otel.capture import codec
from reflight_otel.capture.flow import ASYNC, BLOCKING, Flow, is_cancellation, run_blocking
from reflight_otel.capture.policy import Delivery, Ended, Ticket, cannot_serve
from reflight_otel.capture.scope import Scope, current, entered
from reflight_otel.capture.tracebacks import hide_our_frames
from reflight_otel.instrument.outcomes import raise_if_error, rebuild, shielded
from reflight_otel.instrument.tool_requests import ToolRequests
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind, Outcome
from reflight_otel.schemas.span import Value

_RETURN_OPENS, _RETURN_CLOSES = b'{"$type":"return","value":', b"}"


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    name: str
    arguments: Any
    """What decides whether a replayed call is the same call. Usually a dict."""
    capture: str
    """A `Capture`, or the name of the framework."""
    call_id: str | None = None
    """The id that the model gave the call, where the seam knows it."""
    claimed: bool = False
    """The seam has already found which request of the model this answers."""
    is_error: Callable[[Any], bool] | None = None
    """Tells a returned value that stands for a failure."""
    control_flow: tuple[type[BaseException], ...] = ()
    """Exceptions with which a tool steers its framework, and which are no failure."""


def scope_for_tool(name: str) -> Scope | None:
    """None if the call should just run: there is no run, or another seam has caught it."""
    scope = current()
    return scope if scope and scope.tool != name else None


class Invocation:
    def __init__(self, scope: Scope, tool: ToolCall, ticket: Ticket) -> None:
        self.scope = scope
        self.tool = tool
        self.ticket = ticket
        self.inside = scope.inside(tool.name, ticket)
        self._lossy: dict[str, None] = {}

    @classmethod
    async def begin(cls, scope: Scope, tool: ToolCall, flow: Flow) -> "Invocation":
        call_id = tool.call_id
        if not tool.claimed:
            with shielded(scope):
                requests = scope.state(ToolRequests)
                request = requests.claim(scope, tool.name, tool.arguments, tool.capture, call_id)
                call_id = call_id or (request.id if request else None)
        attributes = {attr.TOOL_CAPTURE: str(tool.capture), attr.TOOL_CALL_ID: call_id or ""}
        encoded = codec.encode(tool.arguments, for_matching=True)
        if encoded.lossy and scope.policy.offline:
            types = ", ".join(encoded.lossy)
            scope.policy.note(
                f"the {types} passed to tool {tool.name} is compared by its type alone"
            )
        call = scope.call(Kind.TOOL, tool.name, encoded.data, attributes)
        return cls(scope, tool, await scope.policy.begin(call, flow))

    async def next(self, flow: Flow) -> Delivery:
        try:
            return await self.ticket.next(flow)
        except BaseException:
            self.ticket.report(Ended(Outcome.CANCELLED))
            raise

    def encode(self, value: Any) -> bytes:
        encoded = codec.encode(value)
        self._lossy.update(dict.fromkeys(encoded.lossy))
        return encoded.data

    def end(
        self, outcome: Outcome, response: bytes = b"", error: bytes = b"", is_error: bool = False
    ) -> None:
        attributes: dict[str, Value] = {attr.TOOL_IS_ERROR: 1} if is_error else {}
        if self._lossy:
            attributes[attr.TOOL_LOSSY] = types = ", ".join(self._lossy)
            self.scope.policy.note(
                f"what tool {self.tool.name} gave back holds a value of type {types}, which "
                "cannot be rebuilt; a replay will have only its text or its plain value. "
                "Prefer plain data, a dataclass or a pydantic model."
            )
        self.ticket.report(Ended(outcome, response, error, attributes))

    def failed(self, error: BaseException) -> None:
        if is_cancellation(error):
            self.end(Outcome.CANCELLED)
        elif isinstance(error, self.tool.control_flow):
            self.end(Outcome.SIGNAL, error=self.encode(error))
        else:
            self.end(Outcome.ERROR, error=self.encode(error))


async def run_tool(scope: Scope, tool: ToolCall, body: Callable[[], Any], flow: Flow) -> Any:
    """Run `body`, or give what it gave when it was recorded. Drive this with the same flow."""
    call = await Invocation.begin(scope, tool, flow)
    try:
        if call.ticket.served:
            ended = await call.next(flow)
            if not isinstance(ended, Ended):
                cannot_serve(scope.policy, f"tool {tool.name} was a generator when it was recorded")
            raise_if_error(scope, ended)
            return rebuild(scope, ended.response)
        with entered(call.inside):
            result = await flow.result(body())
    except BaseException as error:
        if not call.ticket.served:
            call.failed(error)
        hide_our_frames(error)
        raise
    is_error = False
    with shielded(scope):
        is_error = bool(tool.is_error and tool.is_error(result))
    call.end(Outcome.COMPLETE, call.encode(result), is_error=is_error)
    return result


class _Items:
    """A generator tool, one step at a time. Between steps the caller is outside the tool."""

    def __init__(self, call: Invocation, body: Callable[[], Any], flow: Flow) -> None:
        self._call = call
        self._flow = flow
        self._body = body
        self._generator: Any = None

    async def step(self, method: str, value: Any) -> tuple[bool, Any]:
        """`send` or `throw`. Gives whether it yielded, and what it yielded or returned."""
        if self._call.ticket.served:
            return await self._serve(method, value)
        try:
            with entered(self._call.inside):
                self._generator = self._generator or self._body()
                if self._flow.blocks:
                    item = getattr(self._generator, method)(value)
                else:
                    item = await getattr(self._generator, f"a{method}")(value)
        except (StopIteration, StopAsyncIteration) as stop:
            if (returned := getattr(stop, "value", None)) is not None:
                line = _RETURN_OPENS + self._call.encode(returned) + _RETURN_CLOSES
                self._call.ticket.report(line + b"\n")
            self._call.end(Outcome.COMPLETE)
            return False, returned
        except BaseException as error:
            self._call.failed(error)
            raise
        self._call.ticket.report(self._call.encode(item) + b"\n")
        return True, item

    async def _serve(self, method: str, value: Any) -> tuple[bool, Any]:
        scope = self._call.scope
        if method == "send" and value is not None:
            scope.policy.note(f"values sent into tool {self._call.tool.name} are not compared")
        delivery, returned = await self._call.next(self._flow), None
        if isinstance(delivery, bytes) and delivery.startswith(_RETURN_OPENS):
            returned = rebuild(scope, delivery.strip()[len(_RETURN_OPENS) : -1])
            delivery = await self._call.next(self._flow)
        if isinstance(delivery, bytes):
            return True, rebuild(scope, delivery)
        if not isinstance(delivery, Ended) or delivery.response:
            name = self._call.tool.name
            cannot_serve(scope.policy, f"tool {name} was not a generator when it was recorded")
        raise_if_error(scope, delivery)
        return False, returned

    async def close(self) -> None:
        try:
            if generator := self._generator:
                with entered(self._call.inside):
                    closing = generator.close() if self._flow.blocks else generator.aclose()
                    await self._flow.result(closing)
        finally:
            self._call.end(Outcome.CLOSED)


def run_generator_tool(
    scope: Scope, tool: ToolCall, body: Callable[[], Any]
) -> Generator[Any, Any, Any]:
    items = _Items(run_blocking(Invocation.begin(scope, tool, BLOCKING)), body, BLOCKING)
    yielded, value = run_blocking(items.step("send", None))
    while yielded:
        try:
            resume = "send", (yield value)
        except GeneratorExit:
            run_blocking(items.close())
            raise
        except BaseException as error:
            resume = "throw", error
        yielded, value = run_blocking(items.step(*resume))
    return value


async def run_async_generator_tool(
    scope: Scope, tool: ToolCall, body: Callable[[], Any]
) -> AsyncGenerator[Any, Any]:
    items = _Items(await Invocation.begin(scope, tool, ASYNC), body, ASYNC)
    yielded, value = await items.step("send", None)
    while yielded:
        try:
            resume = "send", (yield value)
        except BaseException as error:
            if is_cancellation(error):
                await items.close()
                raise
            resume = "throw", error
        yielded, value = await items.step(*resume)
