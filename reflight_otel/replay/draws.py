"""Serves the clock readings and random values of a recording."""

import linecache
import threading
from collections import defaultdict, deque
from collections.abc import Callable

from reflight_otel.capture.draws import ANY_SITE, Stretch, line_hash, read_draws
from reflight_otel.capture.lanes import Lane
from reflight_otel.capture.policy import Drawn, DrawSite
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.errors import ReplayRefused
from reflight_otel.schemas.span import Recording


class _Queue:
    """One lane's draws at one site."""

    def __init__(self) -> None:
        self.stretches: deque[Stretch] = deque()
        self.taken = False
        self._used = 0
        self._calls_at_overflow: int | None = None

    def pop(self, lane: Lane) -> Drawn | None:
        """None within what a hot loop left out. Raises IndexError when nothing is left."""
        while True:
            stretch = self.stretches[0]
            if self._used < len(stretch.values):
                self._used += 1
                return stretch.values[self._used - 1]
            if self._calls_at_overflow is None:
                self._calls_at_overflow = lane.calls
            # A loop that goes round fewer times now is over once its lane has made a call.
            more = self._used < len(stretch.values) + stretch.skipped
            if more and self._calls_at_overflow == lane.calls:
                self._used += 1
                return None
            self.stretches.popleft()
            self._used, self._calls_at_overflow = 0, None


class Draws:
    def __init__(self, recording: Recording) -> None:
        self._lock = threading.RLock()
        self._sites: dict[DrawSite, dict[str, _Queue]] = defaultdict(lambda: defaultdict(_Queue))
        self._resolved: dict[DrawSite, DrawSite] = {}
        ends = (span for span in recording.spans if not span.is_call)
        for span in (*recording.calls, *ends):
            try:
                for stretch in read_draws(span.data(attr.DRAWS) or b"[]"):
                    self._sites[stretch.site][stretch.lane].stretches.append(stretch)
            except (ValueError, TypeError) as error:
                raise ReplayRefused(f"span {span.span_id} has malformed draws: {error}") from None

    def next(self, site: DrawSite, lane: Lane, take: Callable[[], Drawn]) -> Drawn | None:
        """A draw that the recording lacks is no divergence: the seam makes a value up."""
        with self._lock:
            if site not in self._resolved:
                self._resolved[site] = self._resolve(site)
            queue = self._queue(self._resolved[site], site.place(lane))
            try:
                return queue.pop(lane) if queue else None
            except IndexError:
                return None

    def _resolve(self, site: DrawSite) -> DrawSite:
        """An edited line takes over the draws of a line that its function no longer has."""
        if site in self._sites:
            return site
        present = set(map(line_hash, linecache.getlines(site.file)))
        claimed = set(self._resolved.values())
        for old in self._sites:
            same_place = (old.source, old.function) == (site.source, site.function)
            if same_place and old.line not in present and old not in claimed:
                return old
        return DrawSite(site.source, ANY_SITE, ANY_SITE, "")

    def _queue(self, site: DrawSite, place: str) -> _Queue | None:
        queues = self._sites.get(site, {})
        queue = queues.get(place)
        if queue is None and (queue := _likest(queues, place)):
            queues[place] = queue
        if queue:
            queue.taken = True
        return queue


def _likest(queues: dict[str, _Queue], place: str) -> _Queue | None:
    """For a lane or caller that has another name than it had. Each tool's body is a world apart."""
    lane, _, caller = place.partition("@")
    free = [
        (other.partition("@"), queue)
        for other, queue in queues.items()
        if not queue.taken and _tool_of(other) == _tool_of(place)
    ]
    free.sort(key=lambda pair: (pair[0][0] != lane, pair[0][2] != caller))
    if free:
        return free[0][1]
    return queues.get(lane)  # Imported draws have no caller, and are shared by all.


def _tool_of(place: str) -> str:
    return place.partition("@")[0].partition(".")[0] if place.startswith("s") else ""
