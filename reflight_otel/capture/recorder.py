"""The policy that lets every call happen, and records it."""

import json
import os
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from reflight_otel.capture import faults
from reflight_otel.capture.draws import DrawLog
from reflight_otel.capture.escapes import warning_for
from reflight_otel.capture.flow import Flow
from reflight_otel.capture.identity import Identity, new_id
from reflight_otel.capture.lanes import Lane
from reflight_otel.capture.part import OpenCall, Part
from reflight_otel.capture.policy import Call, Drawn, DrawSite, Ended, Escape, Ticket
from reflight_otel.capture.roster import Report, Roster
from reflight_otel.capture.serial import serially
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Outcome, RunStatus
from reflight_otel.schemas.span import Attributes, Sink, Value

_MOST_NOTES = 50
_PATIENCE_WITH_CHILDREN = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Ending:
    """How the program, request or block ended."""

    status: RunStatus = RunStatus.COMPLETED
    error: bytes = b""
    exit_status: int | None = None
    stdout: bytes | None = None


class Run:
    """This process's share of a run: all of it, or a child's part. Nothing is written until the
    first call. Apart from `note`, its methods run only under `serially`."""

    open: "dict[Run, None]" = {}  # noqa: RUF012
    """Those that have something to seal or to clear away before the process ends."""

    def __init__(
        self,
        identity: Identity,
        sink: Sink,
        describe: Callable[[], Attributes],
        *,
        child_of: Roster | None = None,
    ) -> None:
        self.identity = identity
        self.sink = sink
        self.describe = describe
        self.child_of = child_of
        self.roster: Roster | None = None
        self.draws = DrawLog()
        self.final_text: str | None = None
        self.ending: Ending | None = None
        self.broken = False
        self.main = False
        """The launcher started this process itself, so its ending is the run's."""
        self._notes: dict[str, None] = {}
        self._start_ns = time.time_ns()
        self._part: Part | None = None

    def expect_children(self) -> None:
        if self.child_of is None and self.roster is None and self.ending is None:
            with suppress(OSError):  # Each child then records a run of its own.
                self.roster = Roster.create()
                Run.open[self] = None

    def part(self) -> Part:
        if self._part is None:
            name = new_id(4)
            if self.child_of and not self.child_of.join(name):
                self.identity, self.child_of = Identity.new(), None
            name = name if self.child_of else attr.ROOT_PART
            part = self._part = Part(self.identity, name, self.sink, self._start_ns)
            Run.open[self] = None
            part.guarded(lambda: part.open(self._description()))
            for message in list(self._notes):
                faults.say_once(message)
        return self._part

    def _description(self) -> Attributes:
        described = self.describe()
        if self.child_of:
            return {attr.RUN_VARIABLES: described.get(attr.RUN_VARIABLES, "")}
        return described

    def note(self, message: str) -> None:
        """Said once there is a run: a program that calls no model needs no advice on replay."""
        if message not in self._notes and len(self._notes) < _MOST_NOTES:
            self._notes[message] = None
            if self._part:
                faults.say_once(message)

    def end(self, ending: Ending, *, now: bool = False) -> None:
        """Seal once the calls in flight have ended; or `now`, cutting them off."""
        self.ending = self.ending or ending
        part = self._part
        if part and part.in_flight:
            part.when_idle = self._seal
            for ticket in list(part.in_flight) if now else ():
                outcome = Outcome.CLOSED if ticket.head or ticket.chunks else Outcome.CANCELLED
                ticket.report(Ended(outcome))
        elif self in Run.open:
            self._seal()

    def _seal(self) -> None:
        Run.open.pop(self, None)
        reports = self.roster.close(_PATIENCE_WITH_CHILDREN) if self.roster else {}
        self.roster = None
        if self._part or reports:
            part = self.part()
            Run.open.pop(self, None)
            part.guarded(lambda: self._write_seal(part, reports))

    def _write_seal(self, part: Part, reports: dict[str, Report]) -> None:
        ending, final_text = self.ending or Ending(), self.final_text
        for report in reports.values():
            self._notes.update(dict.fromkeys(report.notes))
            if report.main:
                final_text = final_text if report.final_text is None else report.final_text
                ending = replace(ending, error=ending.error or report.error.encode())
                ending = replace(ending, status=RunStatus.KILLED) if report.killed else ending
        broken = self.broken or part.broken
        whole = not broken and all(r.link and not r.broken for r in reports.values())
        status = ending.status if whole else RunStatus.INCOMPLETE
        attributes: dict[str, Value] = {attr.RUN_STATUS: status.value}
        if ending.exit_status is not None:
            attributes[attr.RUN_EXIT_STATUS] = ending.exit_status
        if reports:
            attributes[attr.RUN_PARTS] = json.dumps({p: r.link for p, r in reports.items()})
        if self._notes and not self.child_of:
            attributes[attr.RUN_NOTES] = json.dumps(list(self._notes), ensure_ascii=False)
        payloads = {attr.ERROR: ending.error, attr.DRAWS: self.draws.drain()}
        payloads = {name: data for name, data in payloads.items() if data}
        if ending.stdout is not None:
            payloads[attr.STDOUT] = ending.stdout
        if final_text is not None:
            payloads[attr.FINAL_TEXT] = final_text.encode(errors="backslashreplace")
        part.seal(attributes, payloads, None if status == RunStatus.COMPLETED else "")
        if self.child_of:
            report = Report(
                link=part.chain.last,
                broken=broken or part.broken,
                main=self.main,
                error=ending.error.decode(),
                final_text=final_text,
                killed=ending.status == RunStatus.KILLED,
                notes=list(self._notes),
            )
            self.child_of.report(part.id, report)

    def forget(self) -> None:
        """In a forked child: the calls in flight are the parent's to end."""
        for ticket in self._part.in_flight if self._part else ():
            ticket.part = None


class Recorder:
    serving = False

    def __init__(self, run: Run) -> None:
        self._run = run
        self._pid = os.getpid()

    @property
    def run(self) -> Run:
        if self._pid != os.getpid():
            parent, self._pid = self._run, os.getpid()
            roster = None if parent.ending else parent.child_of or parent.roster
            identity = parent.identity if roster else Identity.new()
            self._run = Run(identity, parent.sink, parent.describe, child_of=roster)
        return self._run

    def _run_for(self, call: Call) -> Run:
        run = self.run
        if run.ending and not (call.within and run in Run.open):
            # A task has outlived its run. Its calls are a new one, which ends when nothing can
            # reach this policy any more, or with the process.
            run = self._run = Run(Identity.new(), run.sink, run.describe)
            weakref.finalize(self, _end_late_run, run, self._pid).atexit = False
        return run

    def _start(self, call: Call, *, quiet: bool = False) -> OpenCall:
        ticket = OpenCall()

        def start() -> None:
            run = self._run_for(call)
            part = ticket.part = run.part()
            part.guarded(lambda: part.start(ticket, call, run.draws.drain(), quiet))

        serially(start)
        return ticket

    async def begin(self, call: Call, flow: Flow) -> Ticket:
        return self._start(call)

    def infer(self, call: Call, ended: Ended) -> None:
        self._start(call, quiet=True).report(ended)

    def draw(self, site: DrawSite, lane: Lane, take: Callable[[], Drawn]) -> Drawn | None:
        return self.run.draws.add(site, lane, take)

    def escape(self, escape: Escape) -> None:
        if warning := warning_for(escape):
            self.note(warning)

    def note(self, message: str) -> None:
        self.run.note(message)

    def fail(self, message: str) -> None:
        self.run.broken = True
        self.note(f"{message}. The agent goes on; its run is incomplete.")

    def set_final_text(self, text: str) -> None:
        self.run.final_text = text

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


def end_open_runs(ending: Ending) -> None:
    """Seal everything, because the process is about to end."""

    def end_all() -> None:
        for run in list(Run.open):
            run.end(ending, now=True)

    serially(end_all)


def _forget_parents_runs() -> None:
    for run in Run.open:
        run.forget()
    Run.open.clear()


os.register_at_fork(after_in_child=_forget_parents_runs)
