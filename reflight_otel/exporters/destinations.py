"""The places that an outbox delivers to. Each imports what it needs on the outbox's thread."""

from contextlib import nullcontext, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Final

from reflight_otel.exporters.batching import BATCH_BYTES, batches, size_of
from reflight_otel.exporters.export_settings import Target
from reflight_otel.exporters.outbox import Outbox, Parcel
from reflight_otel.exporters.send_errors import Loss
from reflight_otel.schemas.span import Span

if TYPE_CHECKING:
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp

    from reflight_otel.exporters.otlp_sender import Transport
    from reflight_otel.providers.transcripts import Transcripts

_LINGER_S: Final = 0.2


class _SpanDestination:
    @cached_property
    def _transcripts(self) -> "Transcripts":
        from reflight_otel.providers.transcripts import Transcripts

        return Transcripts()

    def _outgoing(self, parcels: list[Parcel]) -> list[Span]:
        from reflight_otel.exporters.content import outgoing, without_usage

        sent = ((outgoing(p.span, p.content, None, self._transcripts), p) for p in parcels)
        return [without_usage(span) if parcel.counted_by else span for span, parcel in sent]


class Endpoint(_SpanDestination):
    linger_s = _LINGER_S

    def __init__(self, target: Target) -> None:
        self.name = target.shown
        self._target = target
        self._transport: Transport | None = None

    def deliver(self, parcels: list[Parcel], outbox: Outbox) -> list[Loss]:
        with outbox.no_fork:
            from reflight_otel.exporters.otlp_sender import Sender, transport_for

            transport = self._transport = self._transport or transport_for(self._target)
            sent = self._outgoing(parcels)

        def send(request: "otlp.ExportTraceServiceRequest") -> "otlp.ExportTraceServiceResponse":
            # gRPC's own threads and locks do not survive a fork during a call.
            with outbox.no_fork if self._target.grpc else nullcontext():
                return transport.send(request)

        sender = Sender(send, outbox.pause)
        return [loss for batch in batches(sent) for loss in sender.send(batch)]

    def finish(self) -> None:
        if self._transport:
            self._transport.close()


class Processors(_SpanDestination):
    """The application's span processors.

    They batch by count, so they are flushed whenever they hold a batch's worth of our bytes. That
    keeps our spans from overfilling their queues, and from sinking the application's requests.
    """

    name = "the application's TracerProvider"
    linger_s = 0.0

    def __init__(self, provider: Any, processors: tuple[Any, ...]) -> None:
        self._provider, self._processors = provider, processors
        self._unflushed = 0

    def deliver(self, parcels: list[Parcel], outbox: Outbox) -> list[Loss]:
        with outbox.no_fork:
            from reflight_otel.exporters.otel_spans import to_sdk

            sent = self._outgoing(parcels)
        losses = []
        for span in sent:
            size = size_of(span)
            if self._unflushed + size > BATCH_BYTES:
                self.finish()
            if problem := self._hand_over(to_sdk(span, self._provider.resource)):
                losses.append(Loss(1, problem))
            self._unflushed += size
        if self._unflushed > BATCH_BYTES:
            self.finish()
        return losses

    def finish(self) -> None:
        for processor in self._processors if self._unflushed else ():
            with suppress(Exception):
                processor.force_flush()
        self._unflushed = 0

    def _hand_over(self, span: Any) -> str:
        problem = ""
        for processor in self._processors:
            try:
                processor.on_end(span)
            except Exception as error:
                problem = f"{type(processor).__name__} raised {type(error).__name__}: {error}"
        return problem


class Meters:
    name = "the application's MeterProvider"
    linger_s = 0.0

    def __init__(self, provider: Any) -> None:
        self._provider = provider

    def deliver(self, parcels: list[Parcel], outbox: Outbox) -> list[Loss]:
        with outbox.no_fork:
            from reflight_otel.exporters.genai_metrics import measure

            measuring = {scope.name for scope in list(getattr(self._provider, "_meters", ()))}
            if spans := [parcel.span for parcel in parcels if parcel.counted_by not in measuring]:
                measure(spans, self._provider)
        return []

    def finish(self) -> None:
        if not getattr(self._provider, "_shutdown", False):
            self._provider.force_flush()
