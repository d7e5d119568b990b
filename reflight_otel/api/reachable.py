"""Refuses a command that visibly loses the start-up hook, as its program would run unobserved."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Final

from reflight_otel.api.programs import PYTHON, SHELLS, Program
from reflight_otel.schemas.errors import ReflightError

NO_CALLS: Final = (
    "the run has no calls, so its replay proves little. If the program made some, they are live at "
    "replay too: their Python did not join, as happens when PYTHONPATH is replaced"
)
_REPLACES_PATH: Final = re.compile(
    r"(?<![\w$])PYTHONPATH=(?!\S*\$\{?PYTHONPATH)|(?:\bunset|\s-u)[ =]PYTHONPATH\b"
)
_MAY_KEEP_HOOK: Final = re.compile(r"\$\{?PYTHONPATH|opentelemetry-instrument")
_SHEBANG: Final = re.compile(rf"#!.*\b(?:{'|'.join(SHELLS)})\b")
_COMMENT: Final = re.compile(r"(?:^|\s)#.*", re.MULTILINE)
_LONGEST_SCRIPT: Final = 100_000


def check_reachable(program: Program) -> None:
    command = program.command
    before = list(takewhile(lambda word: not _is_python(word), command))
    is_wrapped = any(os.path.basename(word) in ("env", *SHELLS) for word in before)
    if is_wrapped and _REPLACES_PATH.search(" ".join(before)):
        raise _replaces_path("the command")
    for name, text in _scripts(before, Path(program.cwd or "")):
        if _REPLACES_PATH.search(text) and not _MAY_KEEP_HOOK.search(text):
            raise _replaces_path(name)
    _check_flags(iter(command[len(before) + 1 :]))


def _is_python(word: str) -> bool:
    return "=" not in word and PYTHON.fullmatch(os.path.basename(word)) is not None


def _replaces_path(who: str) -> ReflightError:
    return ReflightError(
        f"{who} replaces PYTHONPATH, which holds the hook that reflight starts from; set it before "
        "the word reflight instead, or have the shell add to it: PYTHONPATH=src:$PYTHONPATH"
    )


def _scripts(words: Sequence[str], folder: Path) -> Iterator[tuple[str, str]]:
    """The shell script that the command starts with, or gives to a shell, less its comments."""
    shell = next((i for i, word in enumerate(words) if os.path.basename(word) in SHELLS), None)
    given = words[:1] if shell is None else [w for w in words[shell + 1 :] if w[:1] != "-"][:1]
    for word in given:
        with suppress(OSError, ValueError):
            if (file := folder / word).is_file() and file.stat().st_size < _LONGEST_SCRIPT:
                text = file.read_text(errors="replace")
                if shell is not None or _SHEBANG.match(text):
                    yield word, _COMMENT.sub("", text)


def _check_flags(words: Iterator[str]) -> None:
    for flag in words:
        if found := re.fullmatch(r"-[bBdiOPqRsuvx]*([IES])\w*", flag):
            raise ReflightError(
                f"python -{found[1]} ignores the hook that reflight starts from; "
                "run it without that flag"
            )
        if flag in ("-X", "-W"):
            next(words, None)
        elif not flag.startswith("-") or flag[:2] in ("-c", "-m"):
            return
