"""The hash chain over a part's spans.

A span's link is the SHA-256 of the previous link and of the span's `reflight.*` attributes, which
include each payload's own hash. The part's last span is its root, so that link covers them all.
With a key every link is signed, so that a run that was killed can be trusted as far as it goes.
"""

import hashlib
import hmac
import json
import os
from collections import deque
from dataclasses import replace
from typing import Any, Final

from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.payload import Payload, shared_prefix
from reflight_otel.schemas.span import Attributes, Span

KEY_VARIABLE: Final = "REFLIGHT_HMAC_KEY"
SEAL_LOST: Final = f"{attr.SEAL_PREFIX}lost"
"""After spans that could not be written: the first one's index, a colon, and the last's link."""
SEAL_OPEN: Final = f"{attr.SEAL_PREFIX}open"
"""Only in transit: the span never ended, and was given an end because backends require one."""
STARTED: Final = "started"
"""What stands for the previous link in the signature of a span that has not ended."""

_OUTSIDE = (attr.SEAL_LINK, attr.SEAL_HMAC, attr.DERIVED_PREFIX)
_CONVERSATIONS_REMEMBERED = 16


def key_from_environment() -> bytes | None:
    """Stripped, since a key that is read from a file often ends in a newline."""
    return os.fsencode(os.environ.get(KEY_VARIABLE, "").strip()) or None


def link(previous: str, span_id: str, attributes: Attributes) -> str:
    """Values count as text and empty ones not at all, since backends change just that much."""
    content = {
        name: str(value)
        for name, value in attributes.items()
        if name.startswith(attr.PREFIX) and not name.startswith(_OUTSIDE) and value != ""
    }
    text = json.dumps([previous, span_id, content], sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def signature(key: bytes, link: str) -> str:
    return hmac.digest(key, link.encode(), "sha256").hex()


class Hasher:
    """SHA-256 of payloads, which hashes the pieces that start a recent one only once."""

    def __init__(self) -> None:
        self._recent: deque[tuple[tuple[bytes, ...], list[Any]]] = deque(
            maxlen=_CONVERSATIONS_REMEMBERED
        )

    def sha256(self, payload: Payload) -> str:
        pieces = payload.pieces
        if len(pieces) < 2:
            return payload.sha256()
        kept, best = 0, 0
        for position, (earlier, _) in enumerate(self._recent):
            beats_it = earlier[kept : kept + 1] == pieces[kept : kept + 1]
            if beats_it and (count := shared_prefix(earlier, pieces)) > kept:
                kept, best = count, position
        states = self._recent[best][1][: kept + 1] if kept else [hashlib.sha256()]
        if kept and kept * 2 > len(self._recent[best][0]):
            del self._recent[best]  # This payload continues that conversation.
        for piece in pieces[kept:]:
            states.append(states[-1].copy())
            states[-1].update(piece)
        self._recent.appendleft((pieces, states))
        return str(states[-1].hexdigest())


class Chain:
    """Signs with `key`. An importer gives none: it cannot vouch for what it reads."""

    def __init__(self, key: bytes | None = None) -> None:
        self.length = 0
        self.last = ""
        self.key = key
        self._first_lost: int | None = None
        self._lost_before: int | None = None

    def seal(self, span: Span) -> Span:
        attributes = {**span.attributes, attr.SEAL_INDEX: self.length}
        self._lost_before, self._first_lost = self._first_lost, None
        if self._lost_before is not None:
            attributes[SEAL_LOST] = f"{self._lost_before}:{self.last}"
        for name, payload in span.payloads.items():
            if attr.sha256_of(name) not in attributes:
                attributes[attr.sha256_of(name)] = payload.sha256()
        self.last = attributes[attr.SEAL_LINK] = link(self.last, span.span_id, attributes)
        if self.key:
            attributes[attr.SEAL_HMAC] = signature(self.key, self.last)
        self.length += 1
        return replace(span, attributes=attributes)

    def lose_last(self) -> None:
        """It could not be written. The next span says so, or the gap would look like damage."""
        self._first_lost = self.length - 1 if self._lost_before is None else self._lost_before

    def sign_start(self, span: Span) -> Span:
        if not self.key:
            return span
        signed = signature(self.key, link(STARTED, span.span_id, span.attributes))
        return replace(span, attributes={**span.attributes, attr.SEAL_HMAC: signed})
