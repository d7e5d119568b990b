"""The list of seams. A new library needs a file with an `install()`, and a row here."""

import threading
from functools import cache
from importlib import import_module

_SEAMS = (
    "httpx_clients",
    "backoff",
    "concurrency",
    "processes",
    "subprocesses",
    "network",
    "telemetry",
    "clock",
    "chance",
    "prompts",
    "timeouts",
    "frameworks.seams",
    "mcp_clients",
    "requests_sessions",
)
_lock = threading.RLock()


def install() -> None:
    """Seams stay for the life of the process. Outside a run they pass every call through."""
    with _lock:
        _install()


@cache
def _install() -> None:
    for name in _SEAMS:
        import_module(f"{__package__}.{name}").install()
