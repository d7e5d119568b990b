"""The table of subcommands. Each module holds a click command named `command`."""

from typing import NamedTuple


class Entry(NamedTuple):
    section: str
    module: str
    summary: str


_RECORD, _LOOK, _KEEP = "Record and replay", "Look", "Keep house"
_TEST, _MEASURE, _MOVE = "Test", "Measure", "Move runs"

COMMANDS = {
    "demo": Entry(_RECORD, "demo", "Record a failing agent, then replay it offline."),
    "record": Entry(_RECORD, "record", "Run a command and record its model and tool calls."),
    "replay": Entry(_RECORD, "replay", "Run a recording again, offline."),
    "fork": Entry(_RECORD, "fork", "Replay up to a step, then go live as a new run."),
    "runs": Entry(_LOOK, "runs", "List recorded runs."),
    "show": Entry(_LOOK, "show", "Show one run, step by step."),
    "diff": Entry(_LOOK, "diff", "Align two runs and show where they differ."),
    "failures": Entry(_LOOK, "failures", "List recurring failures, each bug once."),
    "costs": Entry(_LOOK, "costs", "Show spend by task, agent, model and day."),
    "serve": Entry(_LOOK, "serve", "Open the timeline in a browser; receive OTLP."),
    "export-static": Entry(_LOOK, "export_static", "Write the timeline as static pages."),
    "sql": Entry(_LOOK, "sql", "Query the store with read-only SQL."),
    "promote": Entry(_TEST, "promote", "Turn a run into a regression test."),
    "test": Entry(_TEST, "test", "Run case files without pytest."),
    "check": Entry(_TEST, "check", "Apply a case's assertions to stored runs."),
    "judge": Entry(_TEST, "judge", "Have a model judge runs, by several votes."),
    "run": Entry(_MEASURE, "run", "Run a case many times, each in a fresh workspace."),
    "compare": Entry(_MEASURE, "compare", "Run a case on several models, side by side."),
    "report": Entry(_MEASURE, "report", "Show a past batch of runs again."),
    "gate": Entry(_MEASURE, "gate", "Fail CI when reliability falls."),
    "impact": Entry(_MEASURE, "impact", "Replay stored runs against today's code."),
    "pull": Entry(_MOVE, "pull", "Fetch a run from a tracing backend by its trace id."),
    "import": Entry(_MOVE, "import_", "Import recordings, traces and transcripts."),
    "export": Entry(_MOVE, "export", "Write runs to a file, or send them to a backend."),
    "otel": Entry(_MOVE, "otel", "Send runs to a backend: export --endpoint."),
    "verify": Entry(_MOVE, "verify", "Check that a run is whole and unchanged."),
    "rm": Entry(_KEEP, "rm", "Delete runs and their payloads."),
    "prune": Entry(_KEEP, "prune", "Delete old runs."),
}
