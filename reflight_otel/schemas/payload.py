"""Exact bytes, held as message-sized pieces so that a repeated conversation is held once."""

import hashlib
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

_AFTER_ARRAY_ITEM = re.compile(rb"\}(?=\s*(?:,\s*\{|\]))")
_CONVERSATIONS_REMEMBERED = 16


@dataclass(frozen=True, slots=True, eq=False)
class Payload:
    """A body or value. Where the pieces are cut has no meaning, but never inside a character."""

    pieces: tuple[bytes, ...]

    @classmethod
    def of(cls, data: bytes) -> "Payload":
        return cls((data,) if data else ())

    @property
    def data(self) -> bytes:
        return b"".join(self.pieces)

    @property
    def text(self) -> str:
        """For people to read: bytes that are not UTF-8 become U+FFFD."""
        return self.data.decode(errors="replace")

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))

    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Payload):
            return NotImplemented
        return self.pieces == other.pieces or self.data == other.data

    def __hash__(self) -> int:
        return hash(self.data)


def shared_prefix(left: Sequence[object], right: Sequence[object]) -> int:
    """How many leading items are equal. Comparing slices keeps the work out of the interpreter."""
    low, high = 0, min(len(left), len(right))
    while low < high:
        middle = (low + high + 1) // 2
        if left[low:middle] == right[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def cut(data: bytes) -> Iterator[bytes]:
    """Cut JSON after each object in an array, never inside a string. Any bytes are accepted."""
    start = scanned = quotes = 0
    for match in _AFTER_ARRAY_ITEM.finditer(data):
        stretch = data[scanned : match.end()].replace(b"\\\\", b"")
        quotes += stretch.count(b'"') - stretch.count(b'\\"')
        scanned = match.end()
        if quotes % 2 == 0:
            yield data[start:scanned]
            start = scanned
    if start < len(data):
        yield data[start:]


@dataclass(frozen=True, slots=True, eq=False)
class _Seen:
    data: bytes
    pieces: tuple[bytes, ...]
    ends: list[int]

    def pieces_leading(self, data: bytes) -> int:
        """How many of these pieces `data` starts with. The last one does not end at a cut."""
        view, low, high = memoryview(self.data), 0, len(self.pieces) - 1
        while low < high:
            middle = (low + high + 1) // 2
            start = self.ends[low - 1] if low else 0
            if data.startswith(view[start : self.ends[middle - 1]], start):
                low = middle
            else:
                high = middle - 1
        return low


class Splitter:
    """Cuts bodies into pieces, scanning only what follows the start shared with a recent one.

    Not thread-safe.
    """

    def __init__(self) -> None:
        self._recent: deque[_Seen] = deque(maxlen=_CONVERSATIONS_REMEMBERED)

    def split(self, data: bytes) -> Payload:
        kept, base = 0, None
        for seen in self._recent:
            if (count := seen.pieces_leading(data)) > kept:
                kept, base = count, seen
        head, ends = (base.pieces[:kept], base.ends[:kept]) if base else ((), [])
        offset = ends.pop() if ends else 0
        rest = tuple(cut(data[offset:]))
        ends.extend(accumulate(map(len, rest), initial=offset))
        if not head:
            del ends[0]
        if base and offset * 2 > len(base.data):
            self._recent.remove(base)  # This body continues that conversation.
        if data:
            self._recent.appendleft(_Seen(data, head + rest, ends))
        return Payload(head + rest)
