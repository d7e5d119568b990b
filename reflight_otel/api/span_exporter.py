"""`DuckDBSpanExporter`: any OpenTelemetry spans into the store."""

import os
import time
from collections.abc import Sequence
from typing import Final
from weakref import WeakSet

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult

from reflight_otel.api.fold import fold_in_child
from reflight_otel.api.notices import notify
from reflight_otel.capture.redaction.redactor import Redactor
from reflight_otel.capture.scope import entered
from reflight_otel.exporters import application
from reflight_otel.exporters.journal import Journal
from reflight_otel.exporters.otel_spans import from_sdk
from reflight_otel.exporters.routes import stores_into
from reflight_otel.schemas.layout import Layout

_FOLD_EVERY_S: Final = 60
_journals: WeakSet[Journal] = WeakSet()


def _leave_parents_journals() -> None:
    for journal in _journals:
        journal.after_fork()


os.register_at_fork(after_in_child=_leave_parents_journals)


class DuckDBSpanExporter(SpanExporter):
    """Journals spans at once, and has them folded into DuckDB each minute and at shutdown.

    `directory` is the store: by default `$REFLIGHT_DIR`, else `.reflight`.
    """

    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        self._layout = Layout.find(directory)
        # Anything can be handed to an exporter, so nothing from one counts as recorded here.
        self._journal = Journal(self._layout, local=False)
        self._redactor = Redactor.from_environment()
        self._folded_at = time.monotonic()
        self._has_written = self._has_complained = self._is_shut_down = False
        _journals.add(self._journal)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if self._is_shut_down:
            return SpanExportResult.FAILURE
        try:
            for span in filter(None, map(from_sdk, spans)):
                # Ours were masked before they were sealed.
                self._journal.end(span if span.run_id else self._redactor.mask_span(span))
                self._has_written = True
        except OSError as error:
            if not self._has_complained:
                self._has_complained = True
                notify(f"cannot write spans to {self._layout.root}: {error.strerror}")
            return SpanExportResult.FAILURE
        if time.monotonic() - self._folded_at > _FOLD_EVERY_S:
            self._fold(wait=False)
        return SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        self._fold(wait=True)
        return True

    def shutdown(self) -> None:
        if not self._is_shut_down:
            self._is_shut_down = True
            self._journal.close()
            self._fold(wait=True)

    def _fold(self, *, wait: bool) -> None:
        self._folded_at = time.monotonic()
        if self._has_written:
            with entered(None):
                fold_in_child(self._layout, wait=wait)


def attach_exporter(layout: Layout) -> None:
    """Carry out `OTEL_TRACES_EXPORTER=reflight` where no distro has: only a distro reads it."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        # Not `set_tracer_provider`, which works once: the application may yet set its own.
        trace._TRACER_PROVIDER = TracerProvider()
    provider = application.tracer_provider()
    if provider and not any(stores_into(p, layout) for p in application.processors_of(provider)):
        provider.add_span_processor(SimpleSpanProcessor(DuckDBSpanExporter(layout.root)))
