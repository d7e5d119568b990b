"""Gets spans to an OTLP endpoint: in batches that it can take, again if it is unavailable.

The SDK's exporters are not used. They cap batches by count, tell a caller nothing of why a batch
failed, ignore rejected spans, and draw from the agent's `random`.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Final, Protocol

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from reflight_otel.exporters.content import is_cut_down, lighter
from reflight_otel.exporters.export_settings import Target
from reflight_otel.exporters.otlp_encoding import encode
from reflight_otel.exporters.send_errors import Refused, TooLarge, Unavailable
from reflight_otel.schemas.span import Span

BATCH_BYTES: Final = 2**20 - 2**16
"""Under the 1 MiB that proxies commonly allow, and well under gRPC's 4 MiB."""
_LONGEST_PAUSE_S: Final = 10.0


class Transport(Protocol):
    def send(self, request: ExportTraceServiceRequest) -> ExportTraceServiceResponse: ...

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Loss:
    spans: int
    reason: str
    too_large: bool = False


def transport_for(target: Target) -> Transport:
    if target.grpc:
        from reflight_otel.exporters.otlp_grpc import GrpcTransport

        return GrpcTransport(target)
    from reflight_otel.exporters.otlp_http import HttpTransport

    return HttpTransport(target)


def size_of(sent: Span) -> int:
    """About its size in a request."""
    texts = (str(item) for pair in sent.attributes.items() for item in pair)
    return 100 + sum(8 + len(t if t.isascii() else t.encode(errors="replace")) for t in texts)


def batches(sent: Iterable[Span]) -> Iterator[list[Span]]:
    """A span larger than a batch goes alone, so that its refusal costs no other."""
    batch: list[Span] = []
    total = 0
    for span in sent:
        size = size_of(span)
        if batch and total + size > BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(span)
        total += size
    if batch:
        yield batch


class Sender:
    """`pause(attempt, seconds, reason)` waits for the next attempt, or returns False to give up."""

    def __init__(self, transport: Transport, pause: Callable[[int, float, str], bool]) -> None:
        self._transport, self._pause = transport, pause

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
                return self._transport.send(request)
            except Unavailable as error:
                # No jitter: the random numbers of this process are the agent's.
                backoff = min(0.1 * 2 ** min(attempt := next(attempts), 10), _LONGEST_PAUSE_S)
                seconds = max(backoff, min(error.retry_after_s, 60))
                if not self._pause(attempt, seconds, str(error)):
                    raise
