"""Leaves out the turns of a request that an earlier request already had.

The seam needs a request's model, its tools and its newest turns. Parsing the whole conversation
for those, on every call, would be most of what recording costs.
"""

import json
import re
from collections import deque
from dataclasses import dataclass

_CONVERSATION_KEYS = ("messages", "input", "contents")
_WORTH_IT = 4096
_CONVERSATIONS_REMEMBERED = 16
_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_read_value = json.JSONDecoder(strict=False).raw_decode


@dataclass(frozen=True, slots=True, eq=False)
class _Known:
    opening: bytes
    """The request up to its first turn."""
    before_last_turn: memoryview


class Abridger:
    def __init__(self) -> None:
        self._recent: deque[_Known] = deque(maxlen=_CONVERSATIONS_REMEMBERED)

    def abridged(self, body: bytes) -> bytes:
        """The same JSON without leading turns, and never without its last."""
        if len(body) < _WORTH_IT:
            return body
        fitting = (k for k in tuple(self._recent) if body.startswith(k.before_last_turn))
        known = max(fitting, key=lambda k: len(k.before_last_turn), default=None)
        short = known.opening + body[len(known.before_last_turn) :] if known else body
        try:
            first, last = _turns(short.decode("latin-1"))  # One character to a byte.
        except (ValueError, IndexError, RecursionError):
            return body
        learnt = _Known(short[:first], memoryview(body)[: len(body) - len(short) + last])
        if known and len(known.before_last_turn) * 2 > len(learnt.before_last_turn):
            self._recent = deque(
                (k for k in tuple(self._recent) if k is not known), self._recent.maxlen
            )
        self._recent.appendleft(learnt)
        return short


def _turns(text: str) -> tuple[int, int]:
    """Where the first and the last turn start."""

    def value_at(position: int) -> tuple[object, int]:
        value, end = _read_value(text, position)
        return value, after_separators(end)

    def after_separators(position: int) -> int:
        found = _BETWEEN_VALUES.match(text, position)
        return found.end() if found else position

    position = after_separators(text.index("{") + 1)
    while True:
        key, position = value_at(position)
        if key in _CONVERSATION_KEYS and text[position] == "[":
            break
        _, position = value_at(position)
    first = position = after_separators(position + 1)
    while True:
        last, (_, position) = position, value_at(position)
        if text[position] == "]":
            return first, last
