"""Finds the recorded call that a live call repeats."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from reflight_otel.capture.policy import Call
from reflight_otel.capture.redaction.redactor import Redactor
from reflight_otel.replay.board import Board
from reflight_otel.replay.canonical import document_of, key_of
from reflight_otel.replay.index import Index, Recorded
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.span import Attributes

_Group = tuple[str, str, str | None, object]


def _group(kind: str, name: str, within: str | None, attributes: Attributes) -> _Group:
    return kind, name, within, attributes.get(attr.MODEL) or None


class Matcher:
    def __init__(
        self, index: Index, board: Board, volatile: Sequence[str], redactor: Redactor | None = None
    ) -> None:
        self.redactor = redactor or Redactor()
        self._last: tuple[Call, Call] | None = None
        self._credentials = Redactor()
        self._index = index
        self._board = board
        self._volatile = volatile
        self._keys: dict[Recorded, bytes] = {}
        self._groups: dict[_Group, list[Recorded]] = defaultdict(list)
        self._lanes: dict[tuple[_Group, str], deque[Recorded]] = defaultdict(deque)
        for call in index.calls:
            group = _group(call.kind, call.name, call.within, call.span.attributes)
            self._groups[group].append(call)
            self._lanes[group, call.lane].append(call)

    def masked(self, call: Call) -> Call:
        """The call as it would have been recorded, which is how it is matched and shown."""
        last = self._last
        if last is None or not (call is last[0] or call is last[1]):
            body = self.redactor.request(call.kind, call.body, call.attributes).data
            name = self.redactor.name(call.kind, call.name)
            attributes = self.redactor.attributes(call.attributes)
            last = self._last = call, replace(call, name=name, body=body, attributes=attributes)
        return last[1]

    def unused(self) -> list[Recorded]:
        return [call for call in self._index.calls if not self._board.is_taken(call.step)]

    def take(self, call: Call) -> Recorded | None:
        """The first unused match, by preference one that the same thread or task made."""
        call = self.masked(call)
        with self._board.locked():
            found = self._first_match(call, self._free(call))
            if found:
                self._board.take(found.step)
            return found

    def _free(self, call: Call) -> Iterator[Recorded]:
        group, is_taken = (
            _group(call.kind, call.name, call.within, call.attributes),
            self._board.is_taken,
        )
        own = self._lanes.get((group, call.lane.path), deque())
        while own and is_taken(own[0].step):
            own.popleft()
        yield from (recorded for recorded in own if not is_taken(recorded.step))
        for recorded in self._peers(call):
            if not is_taken(recorded.step) and recorded.lane != call.lane.path:
                yield recorded

    def again(self, call: Call) -> Recorded | None:
        """The last match, used or not."""
        call = self.masked(call)
        return self._first_match(call, self._peers(call)[::-1])

    def _peers(self, call: Call) -> list[Recorded]:
        return self._groups.get(_group(call.kind, call.name, call.within, call.attributes), [])

    def _first_match(self, call: Call, candidates: Iterable[Recorded]) -> Recorded | None:
        key = None
        for recorded in candidates:
            # An unchanged program sends the very same bytes, and then nothing need be parsed.
            if recorded.span.data(attr.REQUEST) == call.body:
                return recorded
            key = key or key_of(self.document(call))
            if recorded not in self._keys:
                self._keys[recorded] = key_of(self.document(recorded))
            if self._keys[recorded] == key:
                return recorded
        return None

    def document(self, call: Call | Recorded) -> Any:
        if isinstance(call, Call):
            call = self.masked(call)
            return document_of(call.body, call.attributes, self._volatile)
        # A value may count as a secret here that did not where the run was recorded.
        attributes = call.span.attributes
        body = self._credentials.request(call.kind, call.span.data(attr.REQUEST), attributes).data
        return document_of(body, attributes, self._volatile)
