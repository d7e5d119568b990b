"""The values of this process's secret-looking environment variables and flags, whenever set."""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from reflight_otel.capture.redaction.shapes import SECRET, is_generated

_SECRET_NAME = re.compile(
    r"(?i)(^|_)(\w*(apikey|secret|token|password|passwd)|key|pass|pwd|passphrase|pat|auth"
    r"|credentials?)(_|\d*$)"
)
_ABOUT_A_SECRET = re.compile(
    r"(?i)_(file|path|dir|url|uri|endpoint|host|name|id|arn|sock|type|user(name)?|model|region"
    r"|domain|email|address|prefix|audience|issuer|scopes?|tenant|encoding|algorithm|version)$"
    r"|(^|_)(public|publishable|cache|idempotency|partition|sort|routing|object|issue)_key"
    r"|^(pwd|gpg_key)$"
)
_NOT_RANDOM = re.compile(
    r"(?s)[~.]{0,2}(/[\w.-]+)*/([a-z_.-]+|[\w.-]+\.[a-z]{2,4})|\w+://.*|[\d.:TZ +-]{,25}"
    r"|([\w.-]+/)+[\w.-]+\.[a-z]{2,7}"
)
_WORDS = re.compile(r"(?:(?:[A-Z]?[a-z]{2,14}+|[A-Z]{2,14}+|[A-Za-z]?\d{1,4}+[a-z]?\b)[ _./:-]?)+")
_SHORTEST = 12
_MOST_REMEMBERED = 500


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _ABOUT_A_SECRET.search(name)


def is_secret_value(value: str) -> bool:
    """Long and random enough that ordinary text will not hold it by chance."""
    if len(value) < _SHORTEST or len(set(value)) < 6 or SECRET in value:
        return False
    if _NOT_RANDOM.fullmatch(value):
        return False
    digits, words = sum(map(str.isdigit, value)), re.findall("[A-Za-z]+", value)
    unpronounceable = any(re.search("(?i)[^aeiouy]{6}", word) for word in words)
    return digits >= 3 or len(value) >= 32 or unpronounceable or not _WORDS.fullmatch(value)


def in_command(words: Sequence[str]) -> Iterator[str]:
    """The values of `--api-key X`, `--token=X` and `SOME_TOKEN=X`."""
    for word, following in zip(words, (*words[1:], ""), strict=False):
        name, equals, value = word.partition("=")
        value = value if equals else following if name.startswith("--") else ""
        is_name = re.fullmatch(r"[\w-]+", name) and is_secret_name(name.replace("-", "_"))
        if is_name and not value.startswith("--") and is_secret_value(value):
            yield value


def _in_variable(name: str, value: str) -> Iterator[str]:
    if name.startswith(("OTEL_", "REFLIGHT_")) and name.endswith("_HEADERS"):
        # Backends name their key's header freely, as in `x-honeycomb-team=…`.
        for header in re.split(r"[,\n]", unquote(value)):
            words = re.split(r"[=:]", header, maxsplit=1)[-1].split()
            yield from filter(is_generated, words)
    elif is_secret_name(name) and is_secret_value(value.strip()):
        yield value.strip()


class _Known:
    """A value stays secret after its variable is deleted: the program may still hold it."""

    def __init__(self) -> None:
        self._seen: dict[Any, Any] | None = None
        self._values: tuple[str, ...] = ()

    def values(self) -> tuple[str, ...]:
        """The same object for as long as nothing is added."""
        # Comparing the undecoded mapping takes a microsecond; decoding it takes a hundred.
        raw = getattr(os.environ, "_data", os.environ)
        if raw != self._seen:
            if self._seen is None:
                self.add(in_command(sys.orig_argv))
            seen = dict(raw)
            pairs = ((os.fsdecode(name), os.fsdecode(value)) for name, value in seen.items())
            self.add(secret for pair in pairs for secret in _in_variable(*pair))
            self._seen = seen
        return self._values

    def add(self, values: Iterable[str]) -> None:
        if new := [value for value in dict.fromkeys(values) if value not in self._values]:
            self._values = (*self._values, *new)[-_MOST_REMEMBERED:]


_known = _Known()
secret_values = _known.values


def remember(values: Iterable[str]) -> None:
    """Values that were seen in use as credentials, such as a request's API key."""
    _known.add(value for value in values if value not in secret_values() and is_secret_value(value))


def _digest(data: bytes, salt: str) -> str:
    return hashlib.sha256(salt.encode() + data).hexdigest()[:16]


def fingerprints(salt: str) -> list[str]:
    """What lets the launcher find this process's secrets in its output without being told them."""
    values = map(os.fsencode, secret_values())
    return [f"{len(value)}:{value[-1]}:{_digest(value, salt)}" for value in values]


def recognise(prints: Iterable[str], salt: str, output: bytes) -> None:
    """Learn those of another process's secrets that are in `output`."""
    for unknown in set(prints) - set(fingerprints(salt)):
        length, last, digest = unknown.split(":")
        candidates = _ending_in(bytes([int(last)]), int(length), output)
        if found := next((each for each in candidates if _digest(each, salt) == digest), None):
            _known.add([os.fsdecode(found)])


def _ending_in(last: bytes, length: int, data: bytes) -> Iterator[bytes]:
    end = length - 1
    while end := data.find(last, end) + 1:
        yield data[end - length : end]
