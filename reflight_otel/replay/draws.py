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
        self.owner: Lane | None = None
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
            queue = self._queue(self._resolved[site], lane)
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

    def _queue(self, site: DrawSite, lane: Lane) -> _Queue | None:
        queues = self._sites.get(site, {})
        if (queue := queues.get(lane.path)) is None:
            # The lane has another name than it had. Those inside tools' bodies are not free.
            free = (q for path, q in queues.items() if q.owner is None and path[:1] != "s")
            if lane.path[:1] == "s" or (queue := next(free, None)) is None:
                return None
            queues[lane.path] = queue
        queue.owner = lane
        return queue
