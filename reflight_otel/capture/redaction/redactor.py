"""A run's redaction rules, applied to whatever is about to be written or matched."""

import json
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from reflight_otel.capture.redaction import environment, spans
from reflight_otel.capture.redaction.bodies import decoded, encoded
from reflight_otel.capture.redaction.plan import Plan
from reflight_otel.capture.redaction.rules import PII, Rule, customs_of
from reflight_otel.capture.redaction.scan import Scan
from reflight_otel.capture.redaction.values import mask_value
from reflight_otel.capture.settings import Settings
from reflight_otel.providers.wire import array, parse
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.errors import ReplayRefused
from reflight_otel.schemas.payload import Payload, Splitter, cut
from reflight_otel.schemas.span import Attributes, Span, Value

_BYTES_REMEMBERED = 32 * 2**20
_LIKELY_AN_IMAGE = 100_000


class Redactor:
    """Masks credentials, and whatever the rules add. Raises `ReflightError` on a bad rule."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        rules = [rules] if isinstance(rules, str) else list(rules)
        self._pii = any(map(_is_pii, rules))
        self._customs = [each for rule in rules if not _is_pii(rule) for each in customs_of(rule)]
        self._plan: Plan | None = None
        self._splitting = threading.Lock()
        self._splitter = Splitter()
        self._pieces: dict[bytes, bytes] = {}
        self._remembered = 0

    @classmethod
    def from_environment(cls) -> "Redactor":
        return cls(Settings.from_environment().redact)

    def description(self) -> dict[str, Any]:
        """What a replay must know of the rules. Empty for the default."""
        described = {"builtin": [PII] * self._pii, "custom": [c.label for c in self._customs]}
        return {name: labels for name, labels in described.items() if labels}

    def _scan(self) -> Scan:
        values = environment.secret_values()
        if self._plan is None or self._plan.values is not values:
            self._plan, self._pieces = Plan(values, self._pii, self._customs), {}
        return Scan(self._plan)

    def text(self, text: str) -> str:
        return self._scan().text(text)

    def value(self, data: bytes) -> bytes:
        """A value in the codec's JSON."""
        return mask_value(self._scan(), data)

    def fingerprints(self, salt: str) -> list[str]:
        """For the launcher, which records stdout but lacks what this process read from a file."""
        return environment.fingerprints(salt)

    def recognise(self, fingerprints: Iterable[str], salt: str, stdout: bytes | None) -> None:
        environment.recognise(fingerprints, salt, stdout or b"")

    def name(self, kind: str | None, name: str) -> str:
        return spans.mask_name(self._scan(), kind, name)

    def attributes(self, attributes: Attributes) -> dict[str, Value]:
        if command := attributes.get(attr.RUN_COMMAND):
            words = array(parse(str(command)))
            environment.remember(environment.in_command(list(map(str, words))))
        return spans.mask_attributes(self._scan(), attributes)

    def payload(self, name: str, data: bytes) -> Payload:
        """One that is neither a request nor a response."""
        return Payload.of(spans.mask_payload(self._scan(), None, name, data, {}))

    def answer(self, span: Span) -> Span:
        """With its response and error masked. Their hashes must be taken afterwards."""
        return spans.with_masked_answer(self._scan(), span)

    def request(self, kind: str | None, body: bytes, attributes: Attributes) -> Payload:
        """A model's request repeats the last one, so only its new pieces are scanned."""
        if kind != Kind.LLM or not body.startswith(b'{"'):
            return Payload.of(
                spans.mask_payload(self._scan(), kind, attr.REQUEST, body, attributes)
            )
        scan, pieces = self._scan(), self._split(body)
        if self._remembered > max(_BYTES_REMEMBERED, 4 * len(body)):
            self._pieces, self._remembered = {}, 0
        known = self._pieces if scan.plan is self._plan else {}
        for piece in set(pieces).difference(known):
            suspect = len(piece) > _LIKELY_AN_IMAGE or scan.plan.suspects_bytes(piece)
            masked = encoded(scan.json(decoded(piece))) if suspect else piece
            known[piece] = piece if masked == piece else masked
            self._remembered += len(piece)
        return Payload(tuple(map(known.__getitem__, pieces)))

    def _split(self, body: bytes) -> tuple[bytes, ...]:
        # Never waits: after a fork, the thread that holds the lock may not exist.
        if not self._splitting.acquire(blocking=False):
            return tuple(cut(body))
        try:
            return self._splitter.split(body).pieces
        finally:
            self._splitting.release()

    def mask_span(self, span: Span) -> Span:
        """For a span from elsewhere, before it is sealed. A root also gets `description`."""
        masked, scan = self.answer(span), self._scan()
        payloads, attributes = dict(masked.payloads), self.attributes(masked.attributes)
        for name, payload in span.payloads.items():
            if name == attr.REQUEST:
                payloads[name] = self.request(span.kind, payload.data, span.attributes)
            elif name not in (attr.RESPONSE, attr.ERROR):
                payloads[name] = self.payload(name, payload.data)
            if attr.sha256_of(name) in attributes and payloads[name] != payload:
                attributes[attr.sha256_of(name)] = payloads[name].sha256()
        if attr.CALL in attributes:
            attributes[attr.CALL] = self.name(span.kind, str(attributes[attr.CALL]))
        if span.kind == Kind.RUN and (described := self.description()):
            settings = {"redact": described, **span.json(attr.RUN_SETTINGS, {})}
            attributes[attr.RUN_SETTINGS] = json.dumps(settings)
        return replace(
            span,
            name=self.name(span.kind, span.name),
            error=span.error and scan.text(span.error),
            attributes=attributes,
            payloads=payloads,
            events=tuple(replace(e, attributes=self.attributes(e.attributes)) for e in span.events),
            resource=self.attributes(span.resource),
        )


def _is_pii(rule: object) -> bool:
    return isinstance(rule, str) and rule.strip().lower() == PII


def _listed(recorded: Any, key: str) -> list[str]:
    labels = recorded.get(key) if isinstance(recorded, dict) else None
    return list(map(str, labels)) if isinstance(labels, list) else []


def for_replay(recorded: Any, given: Iterable[Rule] = ()) -> Redactor:
    """The rules that a run was recorded with, from their `description` and those given again.

    A rule that the recording did not have is left out: it would hide a difference.
    """
    builtin, wanted = _listed(recorded, "builtin"), _listed(recorded, "custom")
    if unknown := [name for name in builtin if name != PII]:
        raise ReplayRefused(
            f"this version does not know the redaction rule {unknown[0]!r}. Upgrade reflight-otel."
        )
    offered = [custom for custom in Redactor(given)._customs if custom.label in wanted]
    if missing := Counter(wanted) - Counter(custom.label for custom in offered):
        raise ReplayRefused(
            "the run was recorded with redaction rules that were not given: "
            f"{'; '.join(missing.elements())} (… stands for literal text, which is not kept). "
            "Give them again with --redact, REFLIGHT_REDACT or redact=."
        )
    offered.sort(key=lambda custom: wanted.index(custom.label))
    return Redactor([*builtin, *(custom.rule for custom in offered)])
