"""The policy that lets every call happen, and records it."""

import os
import weakref
from collections.abc import Callable

from reflight_otel.capture.escapes import warning_for
from reflight_otel.capture.flow import Flow
from reflight_otel.capture.identity import Identity
from reflight_otel.capture.lanes import Lane
from reflight_otel.capture.part import OpenCall
from reflight_otel.capture.policy import Call, Drawn, DrawSite, Ended, Escape, Ticket
from reflight_otel.capture.run import Ending, Run
from reflight_otel.capture.serial import serially
from reflight_otel.schemas.errors import GovernorKill

_BACKLOG_POLL_S = 0.01


class Recorder:
    serving = offline = False
    may_go_live = True

    def __init__(self, run: Run) -> None:
        self._run = run
        self._pid = os.getpid()
        self.kill: GovernorKill | None = None
        """What a governor stopped the run with."""
        self.on_kill: Callable[[], None] | None = None
        """Called each time that is raised."""
        self._is_backed_up: Callable[[], bool] = getattr(run.sink, "is_backed_up", bool)

    @property
    def run(self) -> Run:
        if self._pid != os.getpid():
            parent, self._pid = self._run, os.getpid()
            roster = None if parent.ending else parent.child_of or parent.roster
            identity = parent.identity if roster else Identity.new()
            self._run = Run(
                identity, parent.sink, parent.describe, parent.redactor, child_of=roster
            )
        return self._run

    def _run_for(self, call: Call) -> Run:
        run = self.run
        if run.ending and not (call.within and run in Run.open):
            # A task has outlived its run. Its calls are a new one, which ends when nothing can
            # reach this policy any more, or with the process.
            run = self._run = Run(Identity.new(), run.sink, run.describe, run.redactor)
            weakref.finalize(self, _end_late_run, run, self._pid).atexit = False
        return run

    def start(self, call: Call, *, quiet: bool = False) -> OpenCall:
        ticket = OpenCall()

        def start() -> None:
            run = self._run_for(call)
            part = ticket.part = run.part()
            part.guarded(lambda: part.start(ticket, call, run.draws.drain(), quiet))

        serially(start)
        return ticket

    async def begin(self, call: Call, flow: Flow) -> Ticket:
        while self._is_backed_up():  # Not under `serially`: calls in flight go on being recorded.
            await flow.sleep(_BACKLOG_POLL_S)
        return self.admit(call)

    def admit(self, call: Call) -> Ticket:
        return self.start(call)

    def infer(self, call: Call, ended: Ended) -> None:
        self.start(call, quiet=True).report(ended)

    def draw(self, site: DrawSite, lane: Lane, take: Callable[[], Drawn]) -> Drawn | None:
        return self.run.draws.add(site, lane, take)

    def escape(self, escape: Escape) -> None:
        if escape.kind == "tool" and not self.run.ending:
            self.open()  # A child that makes no call would otherwise have nothing to report with.
            serially(lambda: self.run.other_uses.update([escape.target]))
        if warning := warning_for(escape):
            self.note(warning)

    def note(self, message: str) -> None:
        self.run.note(message)

    def fail(self, message: str) -> None:
        self.run.broken = True
        self.note(f"{message}. The agent goes on; its run is incomplete.")

    def set_final_text(self, text: str) -> None:
        self.run.final_text = text

    def outwaited(self, seconds: float) -> None:
        """A wait of this length has just run out."""
        serially(lambda: self.run.outwaited(seconds))

    def open(self) -> None:
        """Make the run exist now, whether or not a call follows."""

        def open_part() -> None:
            self.run.part()

        serially(open_part)

    def expect_children(self) -> None:
        serially(lambda: self.run.expect_children())

    def end(self, ending: Ending, *, now: bool = False) -> None:
        serially(lambda: self.run.end(ending, now=now))


def _end_late_run(run: Run, pid: int) -> None:
    if pid == os.getpid():
        serially(lambda: run.end(Ending()))
