"""The settings of a run, from flags, arguments or `REFLIGHT_*` variables."""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

from reflight_otel.capture.limits import Governor
from reflight_otel.schemas.errors import ReflightError

_NO_LIMITS = Governor()


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    name: str | None = None
    task: str | None = None
    agent: str | None = None
    tools: tuple[str, ...] = ()
    """Functions to record as tools, as `module:function`."""
    discover: bool = True
    packages: tuple[str, ...] = ()
    """Installed packages that count as the user's own code."""
    http: tuple[str, ...] = ()
    """Hosts whose HTTP traffic is recorded although it is not a model's."""
    headers: tuple[str, ...] = ()
    """Response headers to keep, beyond the built-in list."""
    volatile: tuple[str, ...] = ()
    """Request fields that matching ignores."""
    draws: bool = True
    """Whether the clock and chance are recorded."""
    draw_secrets: bool = False
    """Whether `secrets` and `os.urandom` are too."""
    model_override: str | None = None
    """Asked for in place of any model that the agent names."""
    governor: Governor = _NO_LIMITS
    redact: tuple[Any, ...] = ()
    """Rules beyond the built-in one for credentials. Only strings reach another process."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Settings":
        values: dict[str, Any] = {}
        for field in fields(cls):
            variable = _variable(field.name)
            parse = _parse_rules if field.name == "redact" else _PARSERS.get(type(field.default))
            if parse and (text := environment.get(variable, "").strip()):
                values[field.name] = parse(variable, text)
        limits = {
            name: parse(variable, text)
            for name, (variable, parse) in _LIMITS.items()
            if (text := environment.get(variable, "").strip())
        }
        return cls(**values, governor=Governor(**limits))

    def to_environment(self) -> dict[str, str]:
        """The variables that give another process these settings."""
        environment: dict[str, str] = {
            variable: json.dumps(getattr(self.governor, name))
            for name, (variable, _) in _LIMITS.items()
            if getattr(self.governor, name) is not getattr(_NO_LIMITS, name)
        }
        for field in fields(self):
            value = getattr(self, field.name)
            if value != field.default and type(field.default) in _PARSERS:
                text = value if isinstance(value, str) else json.dumps(value)
                environment[_variable(field.name)] = text
        return environment

    def override(self, **given: Any) -> "Settings":
        """Lists add to what is set; other values replace it, unless they are None."""
        limits = {name: given.pop(name) for name in _LIMITS if name in given}
        limits = {name: value for name, value in limits.items() if value is not None}
        changes: dict[str, Any] = {"governor": replace(self.governor, **limits)}
        for name, value in given.items():
            if isinstance(present := getattr(self, name), tuple):
                is_one = isinstance(value, str | re.Pattern) or callable(value)
                more = [value] if is_one else value or ()
                changes[name] = tuple(dict.fromkeys((*present, *more)))
            elif value is not None:
                changes[name] = value
        return replace(self, **changes)

    def shared_with_replay(self) -> dict[str, Any]:
        default = Settings()
        values = {name: getattr(self, name) for name in _TRAVEL}
        return {name: value for name, value in values.items() if value != getattr(default, name)}

    def adopt(self, recorded: Mapping[str, Any]) -> "Settings":
        """Add what a recording says it was made with, skipping whatever has the wrong type."""
        given: dict[str, Any] = {}
        for name in _TRAVEL:
            value, default = recorded.get(name), getattr(Settings(), name)
            if isinstance(default, bool):
                given[name] = value if isinstance(value, bool) else default
            elif default is None:
                given[name] = value if isinstance(value, str) else None
            elif isinstance(value, list):
                given[name] = [item for item in value if isinstance(item, str)]
        return self.override(**given)


_TRAVEL = (
    *("tools", "discover", "packages", "http", "headers", "volatile"),
    *("draws", "draw_secrets", "model_override"),
)


def _variable(name: str) -> str:
    return f"REFLIGHT_{name.upper()}"


def parse_switch(variable: str, text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ReflightError(f"{variable} is {text!r}; it takes 1 or 0")


def parse_list(variable: str, text: str) -> tuple[str, ...]:
    """Separated by commas or spaces; or a JSON array, for items that contain those."""
    if text.startswith('["'):
        try:
            return tuple(map(str, json.loads(text)))
        except ValueError as error:
            raise ReflightError(f"{variable} is not a valid JSON array: {error}") from None
    return tuple(text.replace(",", " ").split())


def _parse_rules(_variable: str, text: str) -> tuple[str, ...]:
    """One rule, which may hold any character; or a JSON array of them."""
    with suppress(ValueError):
        rules = json.loads(text)
        if isinstance(rules, list) and rules and all(isinstance(rule, str) for rule in rules):
            return tuple(rules)
    return (text,)


def _parse_dollars(variable: str, text: str) -> float:
    try:
        return float(text.removeprefix("$"))
    except ValueError:
        raise ReflightError(f"{variable} is {text!r}; it takes dollars, such as 0.50") from None


def _parse_count(variable: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ReflightError(f"{variable} is {text!r}; it takes a whole number") from None


_LIMITS: dict[str, tuple[str, Callable[[str, str], Any]]] = {
    "max_cost_usd": ("REFLIGHT_MAX_COST", _parse_dollars),
    "max_total_tokens": ("REFLIGHT_MAX_TOKENS", _parse_count),
    "max_llm_calls": ("REFLIGHT_MAX_LLM_CALLS", _parse_count),
    "loop_breaker": ("REFLIGHT_LOOP_BREAKER", _parse_count),
    "cache_tool_calls": ("REFLIGHT_CACHE_TOOLS", parse_switch),
}
_PARSERS: dict[type, Callable[[str, str], Any]] = {
    type(None): lambda _variable, text: text,
    bool: parse_switch,
    tuple: parse_list,
}
