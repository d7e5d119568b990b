"""The entry point that `opentelemetry-instrument` loads."""

from collections.abc import Collection
from typing import Any

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor

from reflight_otel.api.startup import start_process, stop_process


class ReflightInstrumentor(BaseInstrumentor):
    """`instrument()` records the rest of the process as one run; `uninstrument()` ends that run.

    It is configured by the `REFLIGHT_*` variables.
    """

    def instrumentation_dependencies(self) -> Collection[str]:
        return ()

    def _instrument(self, **kwargs: Any) -> None:
        start_process()

    def _uninstrument(self, **kwargs: Any) -> None:
        stop_process()
