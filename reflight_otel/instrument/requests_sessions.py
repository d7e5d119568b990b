"""The seam in requests: its HTTP adapter, which sees each request and each redirect."""

import json
from collections.abc import Iterator
from http.client import responses as usual_reasons
from typing import Any

from reflight_otel.capture.flow import BLOCKING, run_blocking
from reflight_otel.capture.policy import Ended, Opened, cannot_serve
from reflight_otel.capture.scope import current, entered
from reflight_otel.instrument import exchanges, http_rules, model_override, requests_bodies
from reflight_otel.instrument.error_text import ended_without_credentials
from reflight_otel.instrument.exchanges import Exchange
from reflight_otel.instrument.outcomes import raise_if_error, shielded
from reflight_otel.instrument.patching import patch
from reflight_otel.schemas import attributes as attr

_REASON = "reflight-reason"
"""Holds an unusual reason phrase among the headers, because `raise_for_status` quotes it."""
_BLOCK = 1 << 16


def install() -> None:
    patch("requests.adapters", "HTTPAdapter.send", _send)


def _send(wrapped: Any, adapter: Any, args: Any, kwargs: Any) -> Any:
    scope = current()
    if scope is None:
        return wrapped(*args, **kwargs)
    request = args[0] if args else kwargs["request"]
    headers = {_text(name).lower(): _text(value) for name, value in request.headers.items()}
    target = exchanges.target_of(scope, request.method, request.url, headers)
    if target is None:
        return wrapped(*args, **kwargs)
    body = request.body
    pieces = list(_pieces_of(body))
    target = model_override.in_requests(scope, target, request, pieces)
    body = request.body
    exchange = run_blocking(exchanges.begin(scope, target, b"".join(pieces), BLOCKING))
    if exchange and exchange.served:
        return _serve(exchange, adapter, request)
    if not isinstance(body, bytes | str | None):
        request.body = pieces  # A file or generator has now been read.
    try:
        with entered(None if exchange else scope):
            response = wrapped(*args, **kwargs)
    except BaseException as error:
        if exchange:
            exchange.report(ended_without_credentials(error))
        raise
    finally:
        request.body = body
    if exchange:
        with shielded(scope):
            exchange.report(_head(exchange, response))
            requests_bodies.tap(response, exchange)
    return response


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _pieces_of(body: Any) -> Iterator[bytes]:
    if isinstance(body, str):
        yield body.encode()
    elif hasattr(body, "read"):
        while piece := body.read(_BLOCK):
            yield from _pieces_of(piece)
    elif body is not None:
        try:
            yield bytes(memoryview(body))
        except TypeError:
            for piece in body:
                yield from _pieces_of(piece)


def _head(exchange: Exchange, response: Any) -> Opened:
    headers = http_rules.kept_headers(response.headers.items(), exchange.scope.settings)
    if response.reason != usual_reasons.get(response.status_code, ""):
        headers.append((_REASON, _text(response.reason or "")))
    kept = json.dumps(headers, separators=(",", ":"))
    return Opened({attr.HTTP_STATUS: response.status_code, attr.HTTP_HEADERS: kept})


def _serve(exchange: Exchange, adapter: Any, request: Any) -> Any:
    first = run_blocking(exchange.next(BLOCKING))
    if isinstance(first, Ended):
        try:
            raise_if_error(exchange.scope, first)
        except OSError as error:  # Which all of requests' own errors are.
            if getattr(error, "request", None) is not None:
                vars(error)["request"] = request
            raise
    if not isinstance(first, Opened):
        cannot_serve(exchange.scope.policy, "the recorded response has no status")
    status, headers = exchanges.head_of(first)
    reason = dict(headers).get(_REASON, usual_reasons.get(status, ""))
    headers = [pair for pair in headers if pair[0] != _REASON]
    raw = requests_bodies.served(exchange, request, status, reason, headers)
    return adapter.build_response(request, raw)
