"""Where this process's spans go, and when its journals are folded."""

import _thread
import os
import time
from contextlib import suppress

from reflight_otel.api.fold import fold_in_child
from reflight_otel.api.forwarding import Forwarder, store_other_spans
from reflight_otel.capture.scope import entered
from reflight_otel.exporters.journal import Journal
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.span import Span

_FOLD_EVERY_S = 15.0


class StoreSink:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._journal = Journal(layout)
        self.forwarder = Forwarder(layout)
        self._start_afresh()
        store_other_spans(layout)

    def _start_afresh(self) -> None:
        self._folded_at = time.monotonic()
        self._fold_is_planned = False
        self._wrote_a_root = False
        self.exiting = False

    def start(self, span: Span) -> None:
        try:
            self._journal.start(span)
        finally:
            self.forwarder.start(span)

    def end(self, span: Span) -> None:
        try:
            self._journal.end(span)
        finally:
            self.forwarder.end(span)  # A full disk costs the backend nothing.
        self._wrote_a_root |= span.kind == Kind.RUN
        if self.exiting or self._fold_is_planned:
            return
        if span.kind == Kind.RUN:
            # The process may now idle for hours. A bare thread stays out of the agent's
            # `threading.enumerate()`, and a plain script, whose run ends at exit, never has one.
            with suppress(RuntimeError):
                _thread.start_new_thread(self._fold_after, (_FOLD_EVERY_S,))
                self._fold_is_planned = True
        elif time.monotonic() - self._folded_at > 2 * _FOLD_EVERY_S:
            self._fold_after(0)

    def is_backed_up(self) -> bool:
        return self.forwarder.is_backed_up()

    def backends(self) -> str:
        return self.forwarder.backends()

    def follow(self, backends: str) -> None:
        self.forwarder.follow(backends)

    def _fold_after(self, seconds: float) -> None:
        time.sleep(seconds)
        self._folded_at, self._fold_is_planned = time.monotonic(), False
        if not self.exiting:
            with entered(None):
                fold_in_child(self.layout, wait=False)

    def close(self, *, fold: bool = True) -> None:
        """A child that wrote only its part leaves the fold to the process with the root."""
        self._journal.close()
        self.forwarder.close()
        if self._wrote_a_root and fold:
            with entered(None):
                fold_in_child(self.layout, wait=True)
        self._wrote_a_root = False

    def after_fork(self) -> None:
        self._journal.after_fork()
        self.forwarder.after_fork()
        self._start_afresh()


_sinks: dict[Layout, StoreSink] = {}


def sink_for(layout: Layout) -> StoreSink:
    return _sinks.get(layout) or _sinks.setdefault(layout, StoreSink(layout))


def all_sinks() -> list[StoreSink]:
    return list(_sinks.values())


def _after_fork() -> None:
    for sink in all_sinks():
        sink.after_fork()


def _before_fork() -> None:
    for sink in all_sinks():
        sink.forwarder.before_fork()


def _after_fork_in_parent() -> None:
    for sink in all_sinks():
        sink.forwarder.after_fork_in_parent()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork
)
