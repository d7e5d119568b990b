"""How to replay."""

import math
import os
from dataclasses import dataclass, replace
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Any

from reflight_otel.capture.settings import parse_list, parse_switch
from reflight_otel.schemas.errors import ReflightError

_DEFAULT_WAIT = 5.0


class Match(StrEnum):
    STRICT = "strict"
    LENIENT = "lenient"
    LOOKUP = "lookup"


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    match: str = Match.STRICT
    live_tools: bool = False
    allow_tools: tuple[str, ...] = ()
    allow_network: tuple[str, ...] = ()
    allow_subprocess: tuple[str, ...] = ()
    witness: bool = False
    """Keep what the program did, for assertions to judge."""

    step: int | None = None
    """Pause in the debugger from this step on."""
    retake: bool = False
    """Also record what the program does now, as a new run."""
    fork: bool = False
    at: int | None = None
    """The first step that a fork does not serve. None: the first that differs."""
    results: tuple[tuple[int, str], ...] = ()
    """A fork's changed results: each a step, and JSON."""

    def __post_init__(self) -> None:
        if self.match not in tuple(Match):
            raise ReflightError(f"match is {self.match!r}; it takes strict, lenient or lookup")

    @classmethod
    def from_environment(cls) -> "Options":
        def listed(variable: str) -> tuple[str, ...]:
            return parse_list(variable, os.environ.get(variable, "").strip())

        live_tools = os.environ.get("REFLIGHT_LIVE_TOOLS", "").strip() or "0"
        return cls(
            match=os.environ.get("REFLIGHT_MATCH", "").strip() or Match.STRICT,
            live_tools=parse_switch("REFLIGHT_LIVE_TOOLS", live_tools),
            allow_tools=listed("REFLIGHT_ALLOW_TOOL"),
            allow_network=listed("REFLIGHT_ALLOW_NETWORK"),
            allow_subprocess=listed("REFLIGHT_ALLOW_SUBPROCESS"),
        )

    def override(self, **given: Any) -> "Options":
        """Lists add to what is set; other values replace it, if they are given."""
        added = {k: getattr(self, k) + v if isinstance(v, tuple) else v for k, v in given.items()}
        return replace(self, **{name: value for name, value in added.items() if value})


def allows(patterns: tuple[str, ...], *names: str) -> bool:
    return any(p in ("all", name) or fnmatchcase(name, p) for p in patterns for name in names)


def patience() -> float:
    """The seconds to wait for a call that is due, beyond what it took when it was recorded."""
    text = os.environ.get("REFLIGHT_REPLAY_WAIT", "").strip()
    try:
        seconds = float(text or _DEFAULT_WAIT)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ReflightError(f"REFLIGHT_REPLAY_WAIT is {text!r}; it takes a number of seconds")
    return seconds
