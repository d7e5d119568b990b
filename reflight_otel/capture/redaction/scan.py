"""Masks text. The result is the same however often the text was escaped, before or after.

Replay rests on that: a masked tool result, dumped into the next prompt, must equal that prompt as
it was masked when recorded.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

from reflight_otel.capture import faults
from reflight_otel.capture.redaction import shapes
from reflight_otel.capture.redaction.edits import (
    ANY_ESCAPE,
    JSON_ESCAPE,
    Edit,
    applied,
    in_json,
    located,
    merged,
    unescaped,
)
from reflight_otel.capture.redaction.plan import Plan
from reflight_otel.capture.redaction.rules import UNCHECKED, Stage
from reflight_otel.capture.scope import entered
from reflight_otel.schemas.payload import shared_prefix

STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)"', re.DOTALL)
_CARD_AS_NUMBER = re.compile(r'"\s*:\s*(\d{14,16})(?=\s*[,}])')
_KEY_OF_CARD = re.compile(r"(?i)(card\w*|\bpan|\bcc\w*|number)$")
_BETWEEN_STRINGS = re.compile(r"(?:[\s\d{}\[\]:,.+eE\ufeff-]|true|false|null|NaN|Infinity)*+")
_IMAGE = re.compile(r"(?:data:[\w/+.-]+;base64,)?[A-Za-z0-9+/]{2000,}+=*")
_OPENS_JSON = re.compile(r'\s*[\[{]\s*[\[{"]')
_BASE64_RUN = re.compile(r"[A-Za-z0-9+/_-]*")
_PROVIDER_ID = re.compile(r"(call|toolu|srvtoolu|msg|chatcmpl|resp|fc|rs)[_-][A-Za-z0-9]{20,}")
_BLOB = 200
_DEEPEST = 8
_ROUNDS = 3

_Editor: TypeAlias = Callable[[str], list[Edit]]


def is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


class Scan:
    """One masking job, which counts what it masks."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.count = 0
        self._done: dict[str, tuple[str, int]] = {}

    def text(self, text: str) -> str:
        if text in self._done:
            self.count += self._done[text][1]
        else:
            before = self.count
            self._done[text] = self.fragments([text])[0], self.count - before
        return self._done[text][0]

    def json(self, text: str) -> str:
        """JSON, or a piece of it that splits no string. Only what is masked changes."""
        if not _BETWEEN_STRINGS.fullmatch(STRING.sub("", text)):
            return self.text(text)
        text = STRING.sub(lambda token: self.token(token[0]), text)
        return (
            applied(self._counted(_card_numbers(text), text), [text])[0] if self.plan.pii else text
        )

    def token(self, token: str) -> str:
        """A JSON string, with its quotes."""
        plain = read_string(token)
        masked = self.text(plain)
        return token if masked == plain else f'"{in_json(masked)}"'

    def fragments(self, fragments: list[str]) -> list[str]:
        """Mask the text that these spell together, and keep their number."""
        text = "".join(fragments)
        is_image = not self.plan.reads_everything and _IMAGE.fullmatch(text)
        if not (any(v in text for v in self.plan.values) if is_image else self.plan.suspects(text)):
            return fragments
        for _ in range(_ROUNDS):  # A mask can complete a match for an earlier stage.
            before = fragments
            for stage in self.plan.stages:
                cards = stage.mask == shapes.CARD
                fragments = self._pass(partial(self._found, stage), fragments, cards=cards)
            if fragments == before:
                break
        for function in self.plan.functions:
            fragments = self._pass(partial(_called, function), fragments)
        return fragments

    def _pass(self, editor: _Editor, fragments: list[str], *, cards: bool = False) -> list[str]:
        text = "".join(fragments)
        edits = self._counted(_within_strings(editor, text, cards), text)
        return applied(edits, fragments) if edits else fragments

    def _counted(self, edits: list[Edit], text: str) -> list[Edit]:
        self.count += sum(text[start:end] != new for start, end, new in edits)
        return edits

    def _found(self, stage: Stage, text: str, depth: int = 0) -> list[Edit]:
        plain = unescaped(text, ANY_ESCAPE) if depth < _DEEPEST else text
        if len(plain) == len(text):
            return self._matches(stage, text)
        edits = located(self._found(stage, plain, depth + 1), text, ANY_ESCAPE)
        if stage.literal and (as_written := self._matches(stage, text)):
            return merged([*edits, *_missed(as_written, edits, text)])
        return edits

    def _matches(self, stage: Stage, text: str) -> list[Edit]:
        edits = [
            Edit(start, end, stage.mask)
            for start, end in stage.find(text)
            if stage.anywhere or not _is_chance(text, start, end)
        ]
        if not edits and stage.mask.isascii():
            return []
        masks = [match.span() for match in self.plan.placeholders.finditer(text)]
        whole = set(masks)
        edits = [edit for edit in (_widened(e, masks) for e in edits) if edit[:2] not in whole]
        if not stage.mask.isascii():  # Written out again, so that its escaped forms become one.
            edits += [Edit(*span, stage.mask) for span in masks if text[slice(*span)] == stage.mask]
        return merged(edits)


def read_string(token: str) -> str:
    return unescaped(token[1:-1], JSON_ESCAPE)


def _within_strings(editor: _Editor, text: str, cards: bool, depth: int = 0) -> list[Edit]:
    """A text that is JSON is masked string by string, and so stays JSON."""
    if depth > _DEEPEST or not (_OPENS_JSON.match(text) and is_json(text)):
        return editor(text)
    edits = _card_numbers(text) if cards else []
    for token in STRING.finditer(text):
        inner, offset = (
            _within_strings(editor, read_string(token[0]), cards, depth + 1),
            token.start(1),
        )
        for start, end, new in located(inner, token[1], JSON_ESCAPE):
            edits.append(Edit(offset + start, offset + end, in_json(new)))
    return merged(edits)


def _card_numbers(text: str) -> list[Edit]:
    """The one case where a JSON number is masked: its key says that it is a card's."""
    return [
        Edit(*match.span(1), f'"{shapes.CARD}"')
        for match in _CARD_AS_NUMBER.finditer(text)
        if _KEY_OF_CARD.search(text, max(0, match.start() - 40), match.start())
        and shapes.is_card(match[1])
    ]


def _widened(edit: Edit, spans: Sequence[tuple[int, int]]) -> Edit:
    """So that it cuts none of the spans."""

    def around(position: int) -> Iterator[int]:
        index = bisect_right(spans, (position, 0))
        yield from spans[index - 1] if index and position < spans[index - 1][1] else (position,)

    return Edit(min(around(edit.start)), max(around(edit.end)), edit.text)


def _missed(as_written: list[Edit], found: list[Edit], text: str) -> Iterator[Edit]:
    """Matches such as the name in `CORP\\nancy`, where what looks like an escape is none."""
    escapes = [match.span() for match in ANY_ESCAPE.finditer(text)]
    for edit in as_written:
        wide, after = _widened(edit, escapes), bisect_right(found, (edit.end, 0))
        in_code = wide.start < edit.start and not text.startswith(tuple("bfnrt"), edit.start)
        if not in_code and not (after and found[after - 1].end > edit.start):
            yield wide


def _is_chance(text: str, start: int, end: int) -> bool:
    """Whether a match lies inside an image, a signature or a provider's id."""
    if start and _PROVIDER_ID.fullmatch(text):
        return True
    sides = (text[max(0, start - _BLOB) : start][::-1], text[end : end + _BLOB])
    before, after = (run[0] if (run := _BASE64_RUN.match(side)) else "" for side in sides)
    around = before + after
    if not before or len(around) < _BLOB:
        return False
    return sum(map(str.isupper, around)) * 5 > len(around)


def _called(function: Callable[[str], str], text: str) -> list[Edit]:
    if not text or text == UNCHECKED:
        return []
    try:
        with entered(None):  # What the function itself calls is not the agent's doing.
            new = function(text)
        problem = "" if isinstance(new, str) else f"returned {type(new).__name__}, not a string"
    except (Exception, SystemExit) as error:
        problem = f"raised {type(error).__name__}"  # Its message may quote the text.
    if problem:
        name = getattr(function, "__name__", type(function).__name__)
        faults.say_once(f"the redaction function {name} {problem}; {UNCHECKED} stands for its text")
        return [Edit(0, len(text), UNCHECKED)]
    if new == text:
        return []
    head = shared_prefix(text, new)
    tail = shared_prefix(text[head:][::-1], new[head:][::-1])
    return [Edit(head, len(text) - tail, new[head : len(new) - tail])]
