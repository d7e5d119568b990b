"""A run for each request: begins one when a SERVER or CONSUMER span becomes current.

The span's kind is taken from the call that starts it, because a span that is not sampled, or that
has no SDK behind it, does not keep its kind.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

from opentelemetry import trace

from reflight_otel.capture.scope import Scope, current, enter
from reflight_otel.instrument.outcomes import shielded
from reflight_otel.instrument.patching import patch

End: TypeAlias = Callable[[BaseException | None, bool], None]
"""Takes the exception that ended the request, and whether its span says that it failed."""
Begin: TypeAlias = Callable[[Scope, str], tuple[Scope, End] | None]
"""Takes the enclosing scope and the span's name. None if the request stays in that scope's run."""

_MARK = "_reflight_request"
_BOUNDARIES = (trace.SpanKind.SERVER, trace.SpanKind.CONSUMER)


@dataclass(frozen=True, slots=True)
class _Request:
    token: object
    span: Any
    leave: Callable[[], None]
    end: End
    outer: "_Request | None"


_request: ContextVar[_Request | None] = ContextVar("reflight_request", default=None)


def install(begin: Begin) -> None:
    def attach(wrapped: Any, _runtime: Any, args: Any, kwargs: Any) -> Any:
        token = wrapped(*args, **kwargs)
        span = trace.get_current_span()
        if hasattr(span, _MARK) and (outer := current()):
            with shielded(outer):
                if begun := begin(outer, vars(span).pop(_MARK)):
                    _request.set(_Request(token, span, enter(begun[0]), begun[1], _request.get()))
        return token

    patch("opentelemetry.trace", "NoOpTracer.start_span", _start_span)
    patch("opentelemetry.sdk.trace", "Tracer.start_span", _start_span)
    patch("opentelemetry.context.contextvars_context", "ContextVarsRuntimeContext.attach", attach)
    patch("opentelemetry.context.contextvars_context", "ContextVarsRuntimeContext.detach", _detach)


def _start_span(wrapped: Any, _tracer: Any, args: Any, kwargs: Any) -> Any:
    span = wrapped(*args, **kwargs)
    if (args[2] if len(args) > 2 else kwargs.get("kind")) in _BOUNDARIES and current():
        if not span.is_recording():  # It may be one object, shared by every request.
            span = trace.NonRecordingSpan(span.get_span_context())
        setattr(span, _MARK, str(args[0] if args else kwargs.get("name")))
    return span


def _detach(wrapped: Any, _runtime: Any, args: Any, kwargs: Any) -> Any:
    request = _request.get()
    if request and request.token is (args[0] if args else kwargs.get("token")):
        _request.set(request.outer)
        status = getattr(request.span, "status", None)
        request.end(sys.exception(), bool(status and not status.is_ok))
        request.leave()
    return wrapped(*args, **kwargs)
