"""Fetches a trace from a tracing backend."""

import os
import re
from collections.abc import Iterable
from typing import Final

from reflight_otel.capture.scope import entered
from reflight_otel.importers.backends.client import connected
from reflight_otel.importers.backends.table import BACKENDS, Backend
from reflight_otel.schemas.errors import FormatError, ReflightError
from reflight_otel.schemas.span import Span

# Bare, as Python prints it, in a `traceparent`, or with the dashes of a UUID.
_TRACE_ID: Final = re.compile(r"(?:0x|00-)?([0-9a-f]{16,32})(?:-[0-9a-f]{16}-[0-9a-f]{2})?")
_WRONG_SHAPE: Final = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    RecursionError,
)
_HEADER: Final = re.compile(r"([\w-]+) *[:=] *([ -~]*)", re.ASCII)


def fetch_trace(
    trace: str,
    source: str,
    *,
    url: str | None = None,
    headers: Iterable[str] = (),
    project: str | None = None,
) -> list[Span]:
    """`headers` are written `Name: value`. Raises `ReflightError` rather than return nothing."""
    backend, trace_id = BACKENDS[source], _trace_id(trace)
    address = (url or backend.usual_url).strip()
    with entered(None), connected(backend.title, address, _headers(backend, headers)) as client:
        try:
            spans = backend.fetch(client, trace_id, project)
        except FormatError as error:
            raise FormatError(f"cannot read the trace from {client.name}: {error}") from None
        except _WRONG_SHAPE:
            raise client.misunderstood() from None
    # An older server ignores a filter that it does not know.
    if spans := [span for span in spans if span.trace_id == trace_id]:
        return spans
    where = f" in the project {project!r}" if project else ""
    raise ReflightError(
        f"{client.name} has no trace {trace_id}{where}. A trace id has 32 hex digits, and a "
        "new trace can take some seconds to appear."
    )


def _trace_id(text: str) -> str:
    text = text.strip().lower()
    if found := _TRACE_ID.fullmatch(text) or _TRACE_ID.fullmatch(text.replace("-", "")):
        return found[1].zfill(32)
    raise ReflightError(f"{text[:80]!r} is not a trace id, which has 32 hex digits")


def _headers(backend: Backend, given: Iterable[str]) -> dict[str, str]:
    key = os.environ.get(backend.key_variable, "").strip()
    lines = [f"Authorization: Bearer {key}"] if key else []
    lines += os.environ.get("REFLIGHT_PULL_HEADERS", "").splitlines()
    headers = {}
    for line in filter(None, map(str.strip, (*lines, *given))):
        if not (found := _HEADER.fullmatch(line)):  # Not shown, since it may be a secret.
            raise ReflightError("a header is written 'Name: value', in ASCII, on one line")
        headers[found[1].lower()] = found[2]
    return headers
