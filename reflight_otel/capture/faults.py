"""What happens when the recorder itself goes wrong: say so once, and let the agent go on."""

import contextlib
import os
import sys

from reflight_otel.schemas.terminal import printable

_said: set[str] = set()
_MOST_REMEMBERED = 1000


def say(message: str) -> None:
    """Write a notice to stderr. Not by `logging`, whose handlers and levels are the agent's."""
    with contextlib.suppress(OSError, ValueError, AttributeError, RuntimeError):
        sys.stderr.write(f"reflight: {printable(message)}\n")
        sys.stderr.flush()


def say_once(message: str, key: str | None = None) -> None:
    if (key or message) not in _said and len(_said) < _MOST_REMEMBERED:
        _said.add(key or message)
        say(message)


def describe(error: Exception) -> str:
    """The sentence for a failure to record. With REFLIGHT_DEBUG set, a bug of ours raises."""
    if isinstance(error, OSError):
        where = f" {os.fsdecode(error.filename)}" if isinstance(error.filename, str) else ""
        return f"cannot write to the store{where}: {error.strerror or error}"
    if os.environ.get("REFLIGHT_DEBUG"):
        raise error
    return f"internal error ({type(error).__name__}: {error})"
