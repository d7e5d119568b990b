"""One process's share of a recorded run, from its first call to its seal."""

import json
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

from reflight_otel.capture import faults
from reflight_otel.capture.draws import DrawLog
from reflight_otel.capture.identity import Identity, new_id
from reflight_otel.capture.part import Part
from reflight_otel.capture.policy import Ended
from reflight_otel.capture.redaction.redactor import Redactor
from reflight_otel.capture.roster import Report, Roster
from reflight_otel.capture.serial import serially
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Outcome, RunStatus
from reflight_otel.schemas.span import Attributes, Sink, Value

_MOST_NOTES = 50
_PATIENCE_WITH_CHILDREN = 1.0
_UNOBSERVED = (
    "no Python process joined the recording. The command must start a Python that has "
    "reflight-otel, and keep what PYTHONPATH holds, as in PYTHONPATH=$PYTHONPATH:src"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Ending:
    """How the program, request or block ended."""

    status: RunStatus = RunStatus.COMPLETED
    error: bytes = b""
    exit_status: int | None = None
    stdout: bytes | None = None


@runtime_checkable
class Exporting(Protocol):
    """A sink that also sends spans to tracing backends."""

    def is_backed_up(self) -> bool: ...
    def backends(self) -> str: ...
    def follow(self, backends: str) -> None: ...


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
        redactor: Redactor,
        *,
        child_of: Roster | None = None,
    ) -> None:
        self.identity = identity
        self.sink = sink
        self.describe = describe
        self.redactor = redactor
        self.child_of = child_of
        self.roster: Roster | None = None
        self.draws = DrawLog()
        self.final_text: str | None = None
        self.ending: Ending | None = None
        self.forced: Ending | None = None
        """The governor's kill, which stands however the program goes on to end."""
        self.attributes: dict[str, Value] = {}
        """For the root, learnt while the run is under way."""
        self.other_uses = Counter[str]()
        """Calls of tools' functions that the model did not ask for. A replay allows no more."""
        self.broken = False
        self.main = False
        """The launcher started this process itself, so its ending is the run's."""
        self.launches = False
        """This is the launcher, so all that is recorded comes from its children."""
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
            part = self._part = Part(self.identity, name, self.sink, self._start_ns, self.redactor)
            Run.open[self] = None
            part.guarded(lambda: part.open(self._description()))
            for message in list(self._notes):
                faults.say_once(message)
        return self._part

    def use(self, redactor: Redactor) -> None:
        self.redactor = redactor
        if self._part:
            self._part.redactor = redactor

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
        first, self.ending = self.ending is None, self.ending or ending
        part = self._part
        if part and part.in_flight:
            part.when_idle = self._seal
            for ticket in list(part.in_flight) if now else ():
                outcome = Outcome.CLOSED if ticket.head or ticket.chunks else Outcome.CANCELLED
                ticket.report(Ended(outcome))
        elif self in Run.open:
            self._seal()
        elif first and self.child_of:
            # What a child without calls drew may be in its parent's next prompt.
            with suppress(OSError):
                self.child_of.report(new_id(4), self._report(None))

    def _seal(self) -> None:
        Run.open.pop(self, None)
        reports = self.roster.close(_PATIENCE_WITH_CHILDREN) if self.roster else {}
        self.roster = None
        if self._part or any(report.has_part for report in reports.values()):
            part = self.part()
            Run.open.pop(self, None)
            part.guarded(lambda: self._write_seal(part, reports))

    def _take_in(self, report: Report) -> None:
        self._notes.update(dict.fromkeys(report.notes))
        self.other_uses.update(report.other_uses)
        self.draws.take_in(report.draws.encode())
        stdout = self.ending.stdout if self.ending else None
        self.redactor.recognise(report.secrets, self.identity.run_id, stdout)
        self.broken |= report.broken or (report.has_part and not report.link)
        if report.backends and isinstance(self.sink, Exporting):
            self.sink.follow(report.backends)
        if report.main and report.final_text is not None:
            self.final_text = report.final_text
        if report.governed:
            self.forced = Ending(status=RunStatus.KILLED, error=report.error.encode())
        elif report.main and self.ending and self.ending.status != RunStatus.COMPLETED:
            self.ending = replace(self.ending, error=report.error.encode() or self.ending.error)

    def _outcome(self) -> Ending:
        ending = self.ending or Ending()
        if self.forced:
            return replace(ending, status=self.forced.status, error=self.forced.error)
        return ending

    def _write_seal(self, part: Part, reports: dict[str, Report]) -> None:
        for report in reports.values():
            self._take_in(report)
        ending = self._outcome()
        status = RunStatus.INCOMPLETE if self.broken or part.broken else ending.status
        attributes: dict[str, Value] = {**self.attributes, attr.RUN_STATUS: status.value}
        if ending.exit_status is not None:
            attributes[attr.RUN_EXIT_STATUS] = ending.exit_status
        if self.launches and not reports and (ending.exit_status or 0) >= 0:
            attributes[attr.RUN_NO_REPLAY] = _UNOBSERVED
        if links := {name: report.link for name, report in reports.items() if report.has_part}:
            attributes[attr.RUN_PARTS] = json.dumps(links)
        if self._notes and not self.child_of:
            attributes[attr.RUN_NOTES] = json.dumps(list(self._notes), ensure_ascii=False)
        if self.other_uses and not self.child_of:
            attributes[attr.RUN_OTHER_USES] = json.dumps(self.other_uses)
        payloads = {attr.ERROR: ending.error, attr.DRAWS: self.draws.drain()}
        payloads = {name: data for name, data in payloads.items() if data}
        if ending.stdout is not None:
            payloads[attr.STDOUT] = ending.stdout
        if self.final_text is not None:
            payloads[attr.FINAL_TEXT] = self.final_text.encode(errors="backslashreplace")
        part.seal(attributes, payloads, None if status == RunStatus.COMPLETED else "")
        if self.child_of:
            self.child_of.report(part.id, self._report(part))

    def _report(self, part: Part | None) -> Report:
        return Report(
            has_part=part is not None,
            link=part.chain.last if part else None,
            broken=bool(part and (self.broken or part.broken)),
            main=self.main,
            error=self.redactor.value(error).decode() if (error := self._outcome().error) else "",
            final_text=self.final_text and self.redactor.text(self.final_text),
            governed=self.forced is not None,
            notes=list(map(self.redactor.text, self._notes)),
            other_uses=dict(self.other_uses),
            secrets=self.redactor.fingerprints(self.identity.run_id) if part or self.main else [],
            draws=self.draws.drain().decode(),
            backends=self.sink.backends() if part and isinstance(self.sink, Exporting) else "",
        )

    def outwaited(self, seconds: float) -> None:
        for ticket in self._part.in_flight if self._part else ():
            if ticket.span and not ticket.span.text(attr.WITHIN):
                so_far = (time.time_ns() - ticket.span.start_ns) / 1e9
                ticket.outwaited = int(max(seconds, so_far) * 1000)

    def forget(self) -> None:
        """In a forked child: the calls in flight are the parent's to end."""
        for ticket in self._part.in_flight if self._part else ():
            ticket.part = None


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
