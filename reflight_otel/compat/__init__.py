"""Reflight's session API: `from reflight_otel import compat as reflight`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reflight_otel.compat import adapters
from reflight_otel.compat.errors import ReplayedToolError
from reflight_otel.compat.events import hash_payload, read_events, to_jsonable
from reflight_otel.compat.forks import ForkSession, fork
from reflight_otel.compat.governor import Governor
from reflight_otel.compat.recorder import AsyncRecorder, Recorder, record, record_async, recording
from reflight_otel.compat.redact import redact_common, redact_patterns
from reflight_otel.compat.replayer import AsyncReplayer, Replayer, replay, replay_async
from reflight_otel.schemas.errors import GovernorKill, ReflightError, ReplayDivergence

__all__ = [
    "AsyncRecorder",
    "AsyncReplayer",
    "ForkSession",
    "Governor",
    "GovernorKill",
    "Recorder",
    "ReflightError",
    "ReplayDivergence",
    "ReplayedToolError",
    "Replayer",
    "adapters",
    "fork",
    "hash_payload",
    "read_events",
    "record",
    "record_async",
    "recording",
    "redact_common",
    "redact_patterns",
    "replay",
    "replay_async",
    "to_jsonable",
]

if not TYPE_CHECKING:
    # An agent in production should not pay for loading the test harness.
    def __getattr__(name: str) -> Any:
        if name != "testing":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.testing")
