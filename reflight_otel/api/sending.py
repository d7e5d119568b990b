"""Sends stored runs to an OTLP endpoint."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Final

from reflight_otel.capture.scope import entered
from reflight_otel.capture.seal import SEAL_OPEN
from reflight_otel.exporters.batching import batches
from reflight_otel.exporters.content import outgoing
from reflight_otel.exporters.export_settings import (
    content_setting,
    resource_from_environment,
    target_at,
)
from reflight_otel.exporters.otlp_sender import Sender, transport_for
from reflight_otel.exporters.send_errors import Loss
from reflight_otel.providers.prices import load_prices
from reflight_otel.providers.transcripts import Transcripts
from reflight_otel.schemas.errors import ReflightError
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.span import Recording, Span

_RETRIES: Final = 3


def send_recordings(recordings: Iterable[Recording], endpoint: str) -> int:
    """Returns how many spans were sent. The `OTEL_*` headers, protocol and TLS files apply."""
    target, sent = target_at(endpoint), 0
    losses: list[Loss] = []
    with entered(None), closing(transport_for(target)) as transport:
        sender = Sender(transport.send, _pause)
        for batch in batches(_outgoing(recordings)):
            lost = sender.send(batch)
            losses += lost
            sent += len(batch) - sum(loss.spans for loss in lost)
            if not all(loss.too_large for loss in lost):
                break  # The next batch would fare no better.
    if losses:
        others = f" Spans that arrived whole: {sent:,}." if sent else ""
        reason = losses[-1].reason
        stop = "" if reason.endswith("?") else "."
        raise ReflightError(f"cannot send spans to {target.shown}: {reason}{stop}{others}")
    return sent


def _outgoing(recordings: Iterable[Recording]) -> Iterator[Span]:
    content, resource = content_setting(), resource_from_environment()
    prices, transcripts = load_prices(Layout.find()), Transcripts()
    for recording in recordings:
        for span in recording.spans:
            placed = replace(span, resource=span.resource or resource)
            sent = outgoing(placed, content, prices, transcripts)
            if sent.end_ns is None:
                marked = {**sent.attributes, SEAL_OPEN: 1}
                sent = replace(sent, end_ns=sent.start_ns, attributes=marked)
            yield sent


def _pause(attempt: int, seconds: float, _reason: str) -> bool:
    if attempt < _RETRIES:
        time.sleep(seconds)
    return attempt < _RETRIES
