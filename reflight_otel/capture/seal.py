"""The hash chain over a part's spans.

A span's link is the SHA-256 of the previous link and of the span's `reflight.*` attributes, which
include each payload's own hash. The part's last span is its root, so that link covers them all.
"""

import hashlib
import json
from dataclasses import replace

from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.span import Attributes, Span

_OUTSIDE = (attr.SEAL_LINK, attr.SEAL_HMAC, attr.DERIVED_PREFIX)


def link(previous: str, span_id: str, attributes: Attributes) -> str:
    """Values count as text and empty ones not at all, since backends change just that much."""
    content = {
        name: str(value)
        for name, value in attributes.items()
        if name.startswith(attr.PREFIX) and not name.startswith(_OUTSIDE) and value != ""
    }
    text = json.dumps([previous, span_id, content], sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


class Chain:
    def __init__(self) -> None:
        self.length = 0
        self.last = ""

    def seal(self, span: Span) -> Span:
        attributes = {**span.attributes, attr.SEAL_INDEX: self.length}
        for name, payload in span.payloads.items():
            if attr.sha256_of(name) not in attributes:
                attributes[attr.sha256_of(name)] = payload.sha256()
        self.last = attributes[attr.SEAL_LINK] = link(self.last, span.span_id, attributes)
        self.length += 1
        return replace(span, attributes=attributes)
