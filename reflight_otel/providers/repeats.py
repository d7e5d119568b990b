"""Reads a run's requests in turn. Each repeats an earlier one, so only what is new is parsed."""

import json
import re
from bisect import bisect_right
from collections import deque
from itertools import accumulate
from typing import Any, Final, NamedTuple

from reflight_otel.providers import wire
from reflight_otel.providers.apis import Api
from reflight_otel.schemas.payload import Payload, Splitter, shared_prefix

TURN_KEYS: Final = ("messages", "input", "contents")
_REMEMBERED: Final = 16
_WORTH_SKIPPING: Final = 4096
_KEY: Final = re.compile(r'\s*[{,]\s*"([^"\\]*)"\s*:\s*')
_GAP: Final = re.compile(r"[\s,]*")
_SCAN: Final = json.JSONDecoder(parse_int=str, strict=False).raw_decode


class Body(NamedTuple):
    document: wire.Document
    """The request, whose conversation lacks the turns that were skipped."""
    turns: list[object]
    """The whole conversation. A skipped turn is the very object that was read before."""
    made: list[Any]
    """What the caller made of each turn that was skipped. It may add to this for the others."""


class _Seen(NamedTuple):
    pieces: tuple[bytes, ...]
    piece_ends: list[int]
    head: bytes
    """Up to the conversation's opening bracket."""
    turn_ends: list[int]
    turns: list[object]
    made: list[Any]


class Requests:
    def __init__(self) -> None:
        self._recent: deque[_Seen] = deque(maxlen=_REMEMBERED)
        self._splitter = Splitter()

    def read(self, api: Api, payload: Payload) -> Body:
        pieces = payload.pieces
        if len(pieces) < _REMEMBERED and payload.size < _WORTH_SKIPPING:
            return _whole(api, payload.data)
        if len(pieces) == 1:
            pieces = self._splitter.split(pieces[0]).pieces
        try:
            return self._continued(api, pieces)
        except (ValueError, RecursionError):
            return _whole(api, payload.data)

    def _continued(self, api: Api, pieces: tuple[bytes, ...]) -> Body:
        base, shared, kept = self._nearest(pieces)
        piece_ends = base.piece_ends[:shared] if base else []
        piece_ends += accumulate(map(len, pieces[shared:]), initial=sum(piece_ends[-1:]))
        del piece_ends[shared]
        if base and kept:
            head, start = base.head, base.turn_ends[kept - 1]
            turn_ends, turns = base.turn_ends[:kept], base.turns[:kept]
            made = base.made[:kept]
        else:
            head, turn_ends, turns, made = _head(b"".join(pieces)), [], [], []
            start = len(head)
        first = bisect_right(piece_ends, start)
        rest = b"".join(pieces[first:])[start - (piece_ends[first - 1] if first else 0) :]
        ends = _item_ends(rest)
        document = wire.mapping(wire.loads(head + rest.lstrip(b" \t\r\n,")))
        new = api.reader.turns(document)
        key = head.rsplit(b'"', 2)[1].decode()
        if new is not document.get(key) or len(new) != len(ends):
            raise ValueError("the array is not the conversation")
        turn_ends += (start + end for end in ends)
        turns += new
        if base and kept * 2 > len(base.turns):
            self._recent = deque((s for s in self._recent if s is not base), _REMEMBERED)
        self._recent.appendleft(_Seen(pieces, piece_ends, head, turn_ends, turns, made))
        return Body(document, turns, made)

    def _nearest(self, pieces: tuple[bytes, ...]) -> tuple[_Seen | None, int, int]:
        """The request that shares the most, with how many pieces and how many whole turns."""
        counts = [shared_prefix(seen.pieces, pieces) for seen in self._recent]
        if not (shared := max(counts, default=0)):
            return None, 0, 0
        base = self._recent[counts.index(shared)]
        return base, shared, bisect_right(base.turn_ends, base.piece_ends[shared - 1])


def _whole(api: Api, data: bytes) -> Body:
    document = wire.mapping(wire.loads(data))
    return Body(document, list(api.reader.turns(document)), [])


def _head(data: bytes) -> bytes:
    # In Latin-1 a character is a byte, so positions in the text are positions in the body.
    text, position = data.decode("latin-1"), 0
    while member := _KEY.match(text, position):
        if member[1] in TURN_KEYS and text.startswith("[", member.end()):
            return data[: member.end() + 1]
        position = _SCAN(text, member.end())[1]
    raise ValueError("there is no conversation")


def _item_ends(data: bytes) -> list[int]:
    """Where each item ends, in the rest of an array."""
    text, ends = data.decode("latin-1"), [0]
    while (gap := _GAP.match(text, ends[-1])) and not text.startswith("]", gap.end()):
        ends.append(_SCAN(text, gap.end())[1])
    return ends[1:]
