"""Names for MCP servers that hold no host, path or credential, and so are the same anywhere."""

import re
from collections.abc import Sequence
from pathlib import PurePath

_LAUNCHER = re.compile(r"(python|pypy)[\d.]*|uvx?|pipx|node|npx|bunx?|deno|tsx|(ba)?sh|fastmcp|mcp")
_BEFORE_THE_PROGRAM = frozenset({"run", "-m", "-u", "-y", "--yes", "-q"})
_PROGRAM = re.compile(r"\w[\w.-]*(?=@|==|$)")


def name_of_command(command: str, arguments: Sequence[str]) -> str:
    """The script or package that a launcher starts. After an unknown flag may come a secret."""
    name = PurePath(command).name
    for word in arguments:
        if not _LAUNCHER.fullmatch(name):
            break
        if word not in _BEFORE_THE_PROGRAM:
            program = None if word.startswith("-") else _PROGRAM.match(PurePath(word).name)
            if program is None:
                break
            name = program[0]
    return "stdio" if _LAUNCHER.fullmatch(name) else name


class Tags:
    """What tells the calls to one of a run's servers from those to another."""

    def __init__(self) -> None:
        self.connections: set[str] = set()
        self._sessions: dict[str | None, set[str]] = {}

    def for_connection(self, name: str) -> str:
        """The first needs none, so with one server a tool's arguments are just its arguments."""
        return _unused(name if self.connections else "", self.connections)

    def for_session(self, name: str, within: str | None) -> str:
        """A replay skips the sessions inside a tool, so those count apart."""
        return _unused(name, self._sessions.setdefault(within, set()))


def _unused(name: str, taken: set[str]) -> str:
    tag, number = name, 1
    while tag in taken:
        number += 1
        tag = f"{name} #{number}"
    taken.add(tag)
    return tag
