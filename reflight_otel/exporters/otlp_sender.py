"""Gets spans to an OTLP endpoint: in batches that it can take, again if it is unavailable.

The SDK's exporters are not used. They cap batches by count, tell a caller nothing of why a batch
failed, ignore rejected spans, and draw from the agent's `random`.
"""

from collections.abc import Callable
from itertools import count
from typing import Final, Protocol

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from reflight_otel.exporters.batching import size_of
from reflight_otel.exporters.content import is_cut_down, lighter
from reflight_otel.exporters.export_settings import Target
from reflight_otel.exporters.otlp_encoding import encode
from reflight_otel.exporters.send_errors import Loss, Refused, TooLarge, Unavailable
from reflight_otel.schemas.span import Span

_LONGEST_PAUSE_S: Final = 10.0


class Transport(Protocol):
    def send(self, request: ExportTraceServiceRequest) -> ExportTraceServiceResponse: ...

    def close(self) -> None: ...


def transport_for(target: Target) -> Transport:
    if target.grpc:
        from reflight_otel.exporters.otlp_grpc import GrpcTransport

        return GrpcTransport(target)
    from reflight_otel.exporters.otlp_http import HttpTransport

    return HttpTransport(target)


class Sender:
    """`pause(attempt, seconds, reason)` waits for the next attempt, or returns False to give up."""

    def __init__(
        self,
        send: Callable[[ExportTraceServiceRequest], ExportTraceServiceResponse],
        pause: Callable[[int, float, str], bool],
    ) -> None:
        self._send, self._pause = send, pause

    def send(self, batch: list[Span]) -> list[Loss]:
        try:
            partly = self._persist(encode(batch)).partial_success
        except TooLarge as refusal:
            if half := len(batch) // 2:
                return self.send(batch[:half]) + self.send(batch[half:])
            return self._send_less_of(batch[0], str(refusal))
        except Refused as refusal:
            return [Loss(len(batch), str(refusal))]
        if partly.rejected_spans <= 0:
            return []
        reason = f"it rejected them: {partly.error_message[:200] or 'no reason given'}"
        return [Loss(min(partly.rejected_spans, len(batch)), reason)]

    def _send_less_of(self, span: Span, refusal: str) -> list[Loss]:
        size = size_of(span) / 1e6
        reason = f"it refused {span.name!r} as too large at {size:.1f} MB ({refusal})"
        if (less := lighter(span)) is None:
            return [Loss(1, reason, too_large=True)]
        if (losses := self.send([less])) or not is_cut_down(less):
            return losses
        return [Loss(1, f"{reason}, and got it without its content", too_large=True)]

    def _persist(self, request: ExportTraceServiceRequest) -> ExportTraceServiceResponse:
        attempts = count()
        while True:
            try:
                return self._send(request)
            except Unavailable as error:
                # No jitter: the random numbers of this process are the agent's.
                backoff = min(0.1 * 2 ** min(attempt := next(attempts), 10), _LONGEST_PAUSE_S)
                seconds = max(backoff, min(error.retry_after_s, 60))
                if not self._pause(attempt, seconds, str(error)):
                    raise
