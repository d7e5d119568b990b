"""The `reflight.*` attributes of format 1. docs/format.md describes them for readers.

Values are strings or integers, with JSON in a string where there is structure, because those
survive every backend. No name is a dotted prefix of another: some backends nest names by the dots.
"""

from enum import StrEnum
from typing import Final

FORMAT_VERSION: Final = 1
PREFIX: Final = "reflight."


class Kind(StrEnum):
    """What a span stands for."""

    RUN = "run"
    """The root."""
    PART = "part"
    """A process other than the root's own. It seals that process's calls."""
    LLM = "llm"
    HTTP = "http"
    """Another recorded exchange, such as a file upload or a vector store query."""
    TOOL = "tool"
    MCP = "mcp"
    """An MCP request other than `tools/call`, which is a `tool`."""
    CHECKPOINT = "checkpoint"
    INPUT = "input"


class Outcome(StrEnum):
    """How a call ended."""

    COMPLETE = "complete"
    CLOSED = "closed"
    """The program stopped reading a stream before its end."""
    CANCELLED = "cancelled"
    """The program cancelled the call, or was interrupted, while it waited for an answer."""
    ERROR = "error"
    """The call raised what the `error` payload holds."""
    SIGNAL = "signal"
    """A tool raised what the `error` payload holds to steer its framework, which is no failure."""


class RunStatus(StrEnum):
    RUNNING = "running"
    COMPLETED = "completed"
    ERROR = "error"
    KILLED = "killed"
    INCOMPLETE = "incomplete"


class Capture(StrEnum):
    """How a tool call was seen. Framework seams use their library's name instead."""

    DECORATOR = "decorator"
    NAMED = "named"
    DISCOVERED = "discovered"
    INFERRED = "inferred"
    """No seam saw it, so a replay would run it for real."""
    NOT_RUN = "not_run"
    """The program answered the model's request itself, without running the tool."""


# On every span.
FORMAT: Final = "reflight.format"
KIND: Final = "reflight.kind"
RUN_ID: Final = "reflight.run.id"
PART: Final = "reflight.part"
"""The process that wrote the span: `ROOT_PART`, or a random id."""
ROOT_PART: Final = "root"
MASKED: Final = "reflight.masked"
"""How many values were masked in the span's answer."""
WITHHELD: Final = "reflight.withheld"
"""Why the span went to a backend without its payloads, as a clause."""

# On calls.
SEQ: Final = "reflight.seq"
"""The call's position among those of its part, from 0, by start order."""
CALL: Final = "reflight.call"
"""What was called: an API such as `openai.chat`, a tool's name, `GET /path`, or a label."""
ORDER: Final = "reflight.order"
"""The part's event numbers for this call, as ranges (`3-5,9`): its start, then each delivery."""
UNPAUSED: Final = "reflight.unpaused"
"""Those of the call's events that followed another call's before the event loop fell idle."""
OUTWAITED: Final = "reflight.outwaited"
"""The program gave up waiting for this call: the milliseconds for which a replay holds it back."""
LANE: Final = "reflight.lane"
"""The thread or task that made the call, as a path of spawn positions (`w2.a0`)."""
SITE: Final = "reflight.site"
"""The calling line in the user's code."""
WITHIN: Final = "reflight.within"
"""The span id of the tool call that was running, if any."""
OUTCOME: Final = "reflight.outcome"
SERVED: Final = "reflight.served"
"""1 when the answer came from a fork's parent or the tool cache, so that nothing was spent."""
CHUNKS: Final = "reflight.chunks"
"""The pieces of a streamed response, as `bytes@milliseconds` since the start, space-separated."""

MODEL: Final = "reflight.model"
"""The requested model."""
HTTP_METHOD: Final = "reflight.http.method"
HTTP_URL: Final = "reflight.http.url"
"""The URL without credentials."""
HTTP_REQUEST_TYPE: Final = "reflight.http.request_type"
HTTP_STATUS: Final = "reflight.http.status"
HTTP_HEADERS: Final = "reflight.http.headers"
"""The allow-listed response headers, as a JSON array of pairs with lower-case names."""
WATCHED_TOOLS: Final = "reflight.watched_tools"
"""The declared tools that a seam stood ready to catch, as a JSON array."""

TOOL_CALL_ID: Final = "reflight.tool.call_id"
TOOL_CAPTURE: Final = "reflight.tool.capture"
TOOL_IS_ERROR: Final = "reflight.tool.is_error"
"""1 when the tool returned a result that stands for an error. Raising sets the outcome instead."""
TOOL_EDITED: Final = "reflight.tool.edited"
"""1 when the result is plain JSON that a user gave to a fork."""
TOOL_LOSSY: Final = "reflight.tool.lossy"
"""The types in the result that the codec cannot rebuild, comma-separated."""

# On the root; a part has the status and notes too.
RUN_NAME: Final = "reflight.run.name"
RUN_AGENT: Final = "reflight.run.agent"
RUN_TASK: Final = "reflight.run.task"
RUN_STATUS: Final = "reflight.run.status"
RUN_COMMAND: Final = "reflight.run.command"
"""A JSON array."""
RUN_CWD: Final = "reflight.run.cwd"
RUN_PROJECT: Final = "reflight.run.project"
"""The folder that held both the working folder and the store."""
RUN_TIME_ZONE: Final = "reflight.run.time_zone"
RUN_OTHER_USES: Final = "reflight.run.other_uses"
"""How often each tool's function was called unasked, and so unrecorded: a JSON object."""
RUN_EXIT_STATUS: Final = "reflight.run.exit_status"
RUN_HASH_SEED: Final = "reflight.run.hash_seed"
"""The PYTHONHASHSEED that the launcher gave the program."""
RUN_FORKED_FROM: Final = "reflight.run.forked_from"
RUN_ENDED_AS: Final = "reflight.run.ended_as"
"""The agent's own word for how it ended, such as `max_turns_exceeded`."""
RUN_BATCH: Final = "reflight.run.batch"
"""The batch of repeated runs that this is one of."""
RUN_ATTEMPT: Final = "reflight.run.attempt"
RUN_SETTINGS: Final = "reflight.run.settings"
"""The settings that a replay must share with the recording, as a JSON object."""
RUN_VARIABLES: Final = "reflight.run.variables"
"""The names, never the values, of the key and endpoint variables that were set: a JSON array."""
RUN_NOTES: Final = "reflight.run.notes"
"""Warnings given while recording, as a JSON array of strings."""
RUN_PARTS: Final = "reflight.run.parts"
"""A JSON object of each part's id and its last link, which is null if it never sealed."""
RUN_SOURCE: Final = "reflight.run.source"
"""On a run converted from another tool's record: `reflight`, `claude-code` or `otel`."""
RUN_NO_REPLAY: Final = "reflight.run.no_replay"
"""Why the run cannot be replayed, as a clause."""

# On the spans of a converted run.
SOURCE_FIELDS: Final = "reflight.source_fields"
"""What the other tool's record said and no other attribute holds, as a JSON object."""

# The seal: a hash chain over each part's spans in the order in which they ended.
SEAL_PREFIX: Final = "reflight.seal."
SEAL_INDEX: Final = "reflight.seal.index"
"""How many spans of the part ended before this one. On a root or part, that is their count."""
SEAL_LINK: Final = "reflight.seal.link"
SEAL_HMAC: Final = "reflight.seal.hmac"

# Computed from the rest after the call, and so outside the seal.
DERIVED_PREFIX: Final = "reflight.derived."
COST_USD: Final = "reflight.derived.cost_usd"

INTEGERS: Final = frozenset(
    {FORMAT, SEQ, HTTP_STATUS, TOOL_IS_ERROR, RUN_EXIT_STATUS, RUN_HASH_SEED, SEAL_INDEX, MASKED}
    | {SERVED, OUTWAITED, TOOL_EDITED, RUN_ATTEMPT}
)
"""The attributes to turn back into integers after a backend has made them strings."""

# Payload names.
REQUEST: Final = "request"
"""An HTTP body, or the arguments of another call in the value codec's JSON."""
RESPONSE: Final = "response"
"""A decoded HTTP body, or a result in the codec's JSON. A generator's items are one to a line."""
ERROR: Final = "error"
"""The exception that ended a call or run, in the codec's JSON."""
STDOUT: Final = "stdout"
FINAL_TEXT: Final = "final_text"
DRAWS: Final = "draws"
"""Clock readings and random values taken since the part's previous span started."""


def body_of(payload: str) -> str:
    """The attribute that holds a payload on the wire."""
    return f"{PREFIX}{payload}.body"


def sha256_of(payload: str) -> str:
    """The attribute that holds the SHA-256 of a payload's bytes."""
    return f"{PREFIX}{payload}.sha256"


def encoding_of(payload: str) -> str:
    """The attribute that says `base64`, on the wire, when a payload is not UTF-8."""
    return f"{PREFIX}{payload}.encoding"
