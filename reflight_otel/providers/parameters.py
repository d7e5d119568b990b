"""Request parameters under their `gen_ai.request.*` names, with the types of that convention."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from reflight_otel.providers.wire import Document, array, encodable, string


def _number(value: Any) -> float | None:
    if type(value) is float:
        return value if math.isfinite(value) else None
    return None if _integer(value) is None else float(value)


def _integer(value: Any) -> int | None:
    return value if type(value) is int and abs(value) < 2**63 else None


def _strings(value: Any) -> tuple[str, ...] | None:
    given = value if isinstance(value, tuple) else array(value)
    return tuple(encodable(item) for item in given if string(item)) or None


_READERS: Mapping[str, Callable[[Any], Any]] = {
    "temperature": _number,
    "top_p": _number,
    "top_k": _number,
    "frequency_penalty": _number,
    "presence_penalty": _number,
    "max_tokens": _integer,
    "seed": _integer,
    "choice.count": _integer,
    "stop_sequences": _strings,
    "encoding_formats": _strings,
    "stream": lambda value: True if value is True else None,
}


def read_parameters(settings: Document, names: Mapping[str, str]) -> dict[str, Any]:
    found = {}
    for key, given in settings.items():
        name = names.get(key, key)
        if name in _READERS and (value := _READERS[name](given)) is not None:
            found[name] = value
    return found
