"""The backends, by the name that `--from` takes."""

from collections.abc import Callable
from typing import Final, NamedTuple

from reflight_otel.importers.backends import jaeger, phoenix
from reflight_otel.importers.backends.client import Client
from reflight_otel.schemas.span import Span


class Backend(NamedTuple):
    title: str
    usual_url: str
    fetch: Callable[[Client, str, str | None], list[Span]]
    """Given a trace id and perhaps a project. Empty if there is no such trace."""
    key_variable: str = ""
    """Where the backend's own clients look for a bearer token."""


BACKENDS: Final = {
    "jaeger": Backend("Jaeger", "http://localhost:16686", jaeger.fetch),
    "phoenix": Backend("Phoenix", "http://localhost:6006", phoenix.fetch, "PHOENIX_API_KEY"),
}
