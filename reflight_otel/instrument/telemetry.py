"""Other libraries' telemetry: never reported as an escape, and silent during a replay."""

from typing import Any, Final

from reflight_otel.capture.scope import current
from reflight_otel.capture.usercode import callers, is_user_frame
from reflight_otel.instrument.patching import on_import, wrap

QUIET: Final = {
    "OTEL_TRACES_EXPORTER": "none",
    "OTEL_METRICS_EXPORTER": "none",
    "OTEL_LOGS_EXPORTER": "none",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGFUSE_TRACING_ENABLED": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "DD_TRACE_ENABLED": "false",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "ANONYMIZED_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
}
"""For a replay's environment."""

# Only the modules that send: the same packages also wrap the user's own requests.
_SENDERS = (
    "opentelemetry.exporter.",
    "opentelemetry.sdk._shared_internal.",
    "agents.tracing.processors.",
    "langsmith._internal._background_thread.",
    "langfuse._task_manager.",
    "logfire._internal.exporters.",
    "logfire._internal.config.",
    "sentry_sdk.transport.",
    "posthog.consumer.",
    "ddtrace.internal.writer.",
    "ddtrace.internal.telemetry.",
    "logging.handlers.",
)
_EXPORTERS = {
    "trace_exporter": "OTLPSpanExporter",
    "metric_exporter": "OTLPMetricExporter",
    "_log_exporter": "OTLPLogExporter",
}


def is_sending() -> bool:
    for frame in callers():
        if is_user_frame(frame):
            return False
        if f"{frame.f_globals.get('__name__')}.".startswith(_SENDERS):
            return True
    return False


def install() -> None:
    """An exporter that the application built itself would otherwise retry, and log, and wait."""
    for protocol in ("http", "grpc"):
        for module, name in _EXPORTERS.items():
            on_import(
                f"opentelemetry.exporter.otlp.proto.{protocol}.{module}",
                lambda found, name=name: _silence(found, name),  # type: ignore[misc]
                needed=False,
            )


def _silence(module: Any, exporter: str) -> None:
    results = next(value for name, value in vars(module).items() if name.endswith("ExportResult"))

    def export(wrapped: Any, _exporter: Any, args: Any, kwargs: Any) -> Any:
        scope = current()
        return results.SUCCESS if scope and scope.policy.offline else wrapped(*args, **kwargs)

    wrap(module, f"{exporter}.export", export)
