"""The table of subcommands. Each module holds a click command named `command`."""

from typing import NamedTuple


class Entry(NamedTuple):
    section: str
    module: str
    summary: str


_RECORD, _LOOK, _KEEP = "Record and replay", "Look", "Keep house"

COMMANDS = {
    "demo": Entry(_RECORD, "demo", "Record a failing agent, then replay it offline."),
    "record": Entry(_RECORD, "record", "Run a command and record its model and tool calls."),
    "replay": Entry(_RECORD, "replay", "Run a recording again, offline."),
    "runs": Entry(_LOOK, "runs", "List recorded runs."),
    "show": Entry(_LOOK, "show", "Show one run, step by step."),
    "sql": Entry(_LOOK, "sql", "Query the store with read-only SQL."),
    "rm": Entry(_KEEP, "rm", "Delete runs and their payloads."),
    "prune": Entry(_KEEP, "prune", "Delete old runs."),
}
