"""A flight recorder for AI agents. The names in `__all__` are the public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reflight_otel.api.contexts import recording, set_final_text
    from reflight_otel.api.instrumentor import ReflightInstrumentor
    from reflight_otel.api.replay_blocks import forking, replaying
    from reflight_otel.api.span_exporter import DuckDBSpanExporter
    from reflight_otel.api.store import open_store
    from reflight_otel.capture.limits import Governor
    from reflight_otel.capture.redaction.rules import redact_patterns
    from reflight_otel.instrument.checkpoints import checkpoint
    from reflight_otel.instrument.functions import tool
    from reflight_otel.schemas.errors import GovernorKill, ReflightError, ReplayDivergence

__all__ = [
    "DuckDBSpanExporter",
    "Governor",
    "GovernorKill",
    "ReflightError",
    "ReflightInstrumentor",
    "ReplayDivergence",
    "checkpoint",
    "forking",
    "open_store",
    "recording",
    "redact_patterns",
    "replaying",
    "set_final_text",
    "tool",
]

# Names load on first use, so that an agent never pays for the parts it does not touch.
_HOMES = {
    "DuckDBSpanExporter": "api.span_exporter",
    "ReflightError": "schemas.errors",
    "ReflightInstrumentor": "api.instrumentor",
    "ReplayDivergence": "schemas.errors",
    "open_store": "api.store",
    "recording": "api.contexts",
    "replaying": "api.replay_blocks",
    "forking": "api.replay_blocks",
    "checkpoint": "instrument.checkpoints",
    "redact_patterns": "capture.redaction.rules",
    "Governor": "capture.limits",
    "GovernorKill": "schemas.errors",
    "set_final_text": "api.contexts",
    "tool": "instrument.functions",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
