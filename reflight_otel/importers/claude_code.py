"""Claude Code's stream-json as a run, a line at a time."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, Final

from reflight_otel.capture.redaction.redactor import Redactor
from reflight_otel.importers.claude_code_results import own_share, with_figures
from reflight_otel.importers.claude_code_totals import Answer, reconcile
from reflight_otel.importers.conversion import Conversion, Draft, body, derived_id, value
from reflight_otel.providers import wire
from reflight_otel.providers.wire import Document, mapping, objects, string
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind, RunStatus
from reflight_otel.schemas.errors import FormatError
from reflight_otel.schemas.json_files import Entry, broken
from reflight_otel.schemas.span import Attributes, Span

SOURCE: Final = "claude-code"
RATE_LIMITS: Final = "rate_limits"
"""The key, in the root's `reflight.source_fields`, of each rate-limit event's information."""
_NO_REPLAY: Final = "a Claude Code transcript does not hold the requests that were sent"
_OF_THE_RESULT: Final = ("subtype", "num_turns", "duration_api_ms", "total_cost_usd")
_ENDINGS: Final = {"success": "", "error_max_turns": "max_turns_exceeded"}
_BLOCKS: Final = (
    "text", "thinking", "redacted_thinking", "tool_use", "tool_result", "image", "document",
)  # fmt: skip
_NOT_A_MODEL: Final = "<synthetic>"
"""What Claude Code names as the model of a message that it wrote itself."""


def is_transcript_line(line: Any) -> bool:
    return isinstance(line, dict) and "type" in line and "session_id" in line


class ClaudeCodeReader:
    """One run. A model call ends only with the run, since the result line corrects its usage."""

    def __init__(
        self,
        run_id: str,
        start_ns: int,
        *,
        name: str = SOURCE,
        task: str = "",
        attributes: Attributes | None = None,
        redactor: Redactor | None = None,
    ) -> None:
        self.run_id = run_id
        self.is_over = False
        self.earlier: Document = {}
        """The result line of the session's run before this one."""
        self.rate_limits: list[Document] = []
        self._conversion = Conversion(SOURCE, run_id, start_ns, redactor=redactor)
        named = {attr.RUN_NAME: name, attr.RUN_AGENT: SOURCE, attr.RUN_TASK: task}
        self._about = {**(attributes or {}), **named}
        self._start_ns = self._now_ns = start_ns
        self._unknown: set[str] = set()
        self._unread: set[str] = set()
        self._answers: dict[str, Answer] = {}
        self._tools: dict[str, Draft] = {}
        self._unsent: dict[str | None, list[Document]] = {}
        """For the agent and each subagent, the messages since its last model call."""
        self._waiting_since: dict[str | None, int] = {}

    def start(self) -> list[Span]:
        """The root, not yet ended."""
        return [self._conversion.root({**self._about, attr.RUN_NO_REPLAY: _NO_REPLAY}, {}, None)]

    def feed(self, line: Any, now_ns: int | None = None) -> list[Span]:
        """The spans that a parsed line starts or ends. A line of an unknown type gives none."""
        if not isinstance(line, dict) or not string(line.get("type")):
            raise FormatError('it is not a line of stream-json, which is an object with a "type"')
        if self.is_over:
            return []
        self._now_ns = max(self._now_ns, now_ns or _time_in(line) or 0)
        agent = string(line.get("parent_tool_use_id"))
        if line["type"] in ("assistant", "user") and not isinstance(line.get("message"), dict):
            raise FormatError(f'the {line["type"]} line needs "message", an object')
        match line["type"]:
            case "assistant":
                return self._said(with_figures(self._looked_over(line), self._unread), agent)
            case "user":
                return self._heard(self._looked_over(line), agent)
            case "rate_limit_event":
                self.rate_limits.append(mapping(line.get("rate_limit_info")))
            case "system" if line.get("subtype") == "init":
                self._about[attr.RUN_CWD] = string(line.get("cwd")) or ""
            case "result":
                shown = [answer.usage for answer in self._answers.values()]
                return self._end(own_share(with_figures(line, self._unread), self.earlier, shown))
            case other if "role" in mapping(line.get("message")):
                self._unknown.add(other[:40])
        return []

    def close(self) -> list[Span]:
        """At the end of the stream. Without a result line the run is incomplete."""
        return [] if self.is_over else self._end(None)

    def _looked_over(self, line: Document) -> Document:
        message = mapping(line["message"])
        kinds = (block.get("type") for block in objects(message.get("content")))
        self._unknown.update(str(kind)[:40] for kind in kinds if kind not in _BLOCKS)
        return message

    def _said(self, message: Document, agent: str | None) -> list[Span]:
        spans, key = [], string(message.get("id")) or f"message {len(self._answers)}"
        if message.get("model") == _NOT_A_MODEL:
            return []
        if key not in self._answers:
            model = string(message.get("model")) or ""
            request = {"model": model, "messages": self._unsent.pop(agent, [])}
            draft = Draft(
                key=key,
                kind=Kind.LLM,
                name="anthropic.messages",
                start_ns=self._waiting_since.get(agent, self._now_ns if agent else self._start_ns),
                within=agent,
                attributes={attr.MODEL: model},
                payloads={attr.REQUEST: body(request)},
            )
            self._answers[key] = Answer(draft, model)
            spans.append(self._conversion.call(draft))
        self._answers[key].add(message, self._now_ns)
        self._waiting_since[agent] = self._now_ns
        for block in objects(message.get("content")):
            call_id = string(block.get("id"))
            if block.get("type") == "tool_use" and call_id and call_id not in self._tools:
                self._tools[call_id] = draft = Draft(
                    key=call_id,
                    kind=Kind.TOOL,
                    name=string(block.get("name")) or "",
                    start_ns=self._now_ns,
                    within=agent,
                    attributes={attr.TOOL_CALL_ID: call_id, attr.TOOL_CAPTURE: SOURCE},
                    payloads={attr.REQUEST: value(block.get("input", {}))},
                )
                spans.append(self._conversion.call(draft))
        return spans

    def _heard(self, message: Document, agent: str | None) -> list[Span]:
        content, spans = message.get("content"), []
        self._unsent.setdefault(agent, []).append({"role": "user", "content": content})
        self._waiting_since[agent] = self._now_ns
        if agent is None and not (self._answers or self._about[attr.RUN_TASK]):
            self._about[attr.RUN_TASK] = string(_plain(content)) or ""
        for block in objects(content):
            draft = self._tools.get(string(block.get("tool_use_id")) or "")
            if draft and draft.end_ns is None:
                draft.end_ns = self._now_ns
                draft.payloads[attr.RESPONSE] = value(_plain(block.get("content")))
                if block.get("is_error"):
                    draft.error, draft.attributes[attr.TOOL_IS_ERROR] = "", 1
                spans.append(self._conversion.call(draft))
        return spans

    def _end(self, result: Document | None) -> list[Span]:
        self.is_over, stated = True, result or {}
        answers = reconcile(list(self._answers.values()), stated, self._now_ns)
        spans = [self._conversion.call(answer.finished()) for answer in answers]
        text, subtype = string(stated.get("result")), string(stated.get("subtype")) or "success"
        failed = bool(stated.get("is_error")) or subtype != "success"
        status = RunStatus.ERROR if failed else RunStatus.COMPLETED
        kept = {name: stated[name] for name in _OF_THE_RESULT if name in stated}
        attributes = {
            **self._about,
            attr.RUN_STATUS: (status if result else RunStatus.INCOMPLETE).value,
            attr.RUN_NO_REPLAY: _NO_REPLAY,
            attr.RUN_ENDED_AS: _ENDINGS.get(subtype, subtype),
            attr.RUN_NOTES: json.dumps(notes) if (notes := list(self._notes())) else "",
            attr.SOURCE_FIELDS: wire.dumps({**kept, RATE_LIMITS: self.rate_limits}),
        }
        payloads = {attr.FINAL_TEXT: wire.encodable(text).encode()} if text else {}
        error = (text or subtype) if failed else None
        # An open root lets the whole transcript complete the run later.
        end_ns = max(self._now_ns, self._start_ns + _duration_ns(stated)) if result else None
        return [*spans, self._conversion.root(attributes, payloads, end_ns, error)]

    def _notes(self) -> Iterator[str]:
        if self.rate_limits:
            statuses = dict.fromkeys(str(info.get("status")) for info in self.rate_limits)
            yield f"rate-limit events: {len(self.rate_limits)} ({', '.join(statuses)})"
        if kinds := ", ".join(sorted(self._unknown)):
            yield f"messages or blocks of an unknown type were not read as calls: {kinds}"
        if names := ", ".join(sorted(self._unread)):
            yield f"figures that are not numbers were left out of the totals: {names}"


def read_transcript(
    entries: Iterable[Entry], file_name: str, run_name: str, saved_ns: int
) -> list[Span]:
    """Each result line ends a run. Without times in the lines, the last ended at `saved_ns`."""
    runs: list[list[Entry]] = [[]]
    for entry in entries:
        runs[-1].append(entry)
        if mapping(entry.value).get("type") == "result":
            runs.append([])
    spans = []
    results: dict[str, Document] = {}
    for run in runs:
        lines = [mapping(entry.value) for entry in run]
        said = [line for line in lines if line.get("type") in ("assistant", "result")]
        first = said[0] if said else {}
        mark = mapping(first.get("message")).get("id") or first.get("uuid")
        session = next(filter(None, (line.get("session_id") for line in lines)), None)
        start_ns = next(filter(None, map(_time_in, lines)), None)
        last = with_figures(lines[-1], set()) if lines else {}
        start_ns = start_ns or saved_ns - _duration_ns(last)
        reader = ClaudeCodeReader(derived_id(SOURCE, session, mark), start_ns, name=run_name)
        reader.earlier, results[str(session)] = results.get(str(session), {}), last
        for place, line in run:
            try:
                spans += reader.feed(line)
            except FormatError as error:
                raise broken(file_name, place, error) from None
        if said or len(runs) == 1:
            spans += reader.close()
    return spans


def _plain(content: Any) -> Any:
    """Blocks that are all text, as text."""
    texts = [string(block.get("text")) for block in objects(content)]
    is_text = isinstance(content, list) and len(texts) == len(content) and all(texts)
    return "\n".join(filter(None, texts)) if is_text else content


def _duration_ns(result: Document) -> int:
    return (wire.count(result.get("duration_ms")) or 0) * 1_000_000


def _time_in(line: Document) -> int | None:
    try:
        return int(datetime.fromisoformat(line["timestamp"]).timestamp() * 1e6) * 1000
    except (KeyError, TypeError, ValueError, OverflowError, OSError):
        return None
