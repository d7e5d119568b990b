"""The rules in force at one moment, with the quick test that lets most text go unscanned."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from reflight_otel.capture.redaction import rules, shapes
from reflight_otel.capture.redaction.rules import Custom, Stage

_BUILT_IN = (shapes.SECRET, shapes.EMAIL, shapes.PHONE, shapes.CARD, rules.CUSTOM, rules.UNCHECKED)
# Escapes that could hide a hint. Encoders write these for few characters, if any.
_HIDING = re.compile(r"\\(?:/|u00[2-7])")
_PII_HINT = re.compile(r"[@+\d](?:(?<=@)|(?<=\+)[1-9]|\d\d[ .)-]+\d{3}|\d{13}|(?<=%\d)[0B])")


@lru_cache(maxsize=8)
def _hints(values: tuple[str, ...]) -> tuple[str, ...]:
    """Of a value, its longest stretch that no escaping changes."""
    own = (max(re.split(r"[^A-Za-z0-9_.-]", value), key=len) for value in values)
    return (*(hint for shape in shapes.CREDENTIALS for hint in shape.hints), *own)


def _has_hint(text: str, hints: tuple[str, ...]) -> bool:
    return any(map(text.__contains__, hints)) or _HIDING.search(text) is not None


_SHORT = 200
_short_has_hint = lru_cache(maxsize=256)(_has_hint)  # Each call has the same URL, site and model.


class Plan:
    def __init__(self, values: tuple[str, ...], pii: bool, customs: Sequence[Custom]) -> None:
        self.values = values
        self.pii = pii
        own = [custom.action for custom in customs if isinstance(custom.action, Stage)]
        self.stages = (*rules.credential_stages(values), *(rules.PII_STAGES if pii else ()), *own)
        self.functions: list[Callable[[str], str]] = [
            custom.action for custom in customs if not isinstance(custom.action, Stage)
        ]
        self.masks = (*_BUILT_IN, *(stage.mask for stage in own if stage.mask))
        self.reads_everything = bool(customs)
        self._hints = _hints(values)

    @property
    def placeholders(self) -> re.Pattern[str]:
        return _any_of(self.masks)

    def suspects(self, text: str) -> bool:
        """False only if there is nothing to mask in the text, escaped or not."""
        if self.reads_everything or (self.pii and _PII_HINT.search(text)):
            return True
        return (_short_has_hint if len(text) < _SHORT else _has_hint)(text, self._hints)

    def suspects_bytes(self, data: bytes) -> bool:
        return self.suspects(data.decode("latin-1"))


@lru_cache(maxsize=32)
def _any_of(masks: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(masks, key=len, reverse=True))))
