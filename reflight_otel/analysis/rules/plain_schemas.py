"""Sees at a glance that arguments fit their schema, as nearly all do.

jsonschema takes a tenth of a second to import and is slow on each call, so it is asked only when
this has a doubt. Whatever is unusual here is a doubt, and never a finding.
"""

import operator
import re
from collections.abc import Callable, Mapping, Sized
from typing import Any, Final, TypeAlias

Schema: TypeAlias = Mapping[str, Any]
_Check: TypeAlias = Callable[[Any, Any, Schema, Schema], bool]
"""Takes a keyword's argument, the value, the schema with that keyword, and the whole schema."""

_DIALECT: Final = re.compile(r"draft-07|2019-09|2020-12")
_LOCAL: Final = re.compile(r"#/(\$defs|definitions)/(\w+)", re.ASCII)
_NOTES: Final = frozenset(
    {"title", "description", "default", "examples", "format", "deprecated", "nullable"}
    | {"$comment", "$defs", "definitions"}
)
_TYPES: Final[Mapping[type, tuple[str, ...]]] = {
    str: ("string",),
    int: ("integer", "number"),
    float: ("number",),
    bool: ("boolean",),
    type(None): ("null",),
    list: ("array",),
    dict: ("object",),
}


def surely_fits(schema: Schema, value: Any) -> bool:
    try:
        return _fits(schema, value, schema)
    except (AttributeError, LookupError, TypeError, RecursionError):  # The schema is broken.
        return False


def _fits(schema: Any, value: Any, root: Schema) -> bool:
    if type(schema) is bool:
        return schema
    for keyword, given in schema.items():
        if keyword not in _NOTES and not _CHECKS[keyword](given, value, schema, root):
            return False
    return True


def _type(given: Any, value: Any, *_: Schema) -> bool:
    names = _TYPES[type(value)]
    return any(name in names for name in given) if type(given) is list else given in names


def _properties(given: Any, value: Any, _: Schema, root: Schema) -> bool:
    if type(value) is dict:
        for name, item in value.items():
            if name in given and not _fits(given[name], item, root):
                return False
    return True


def _others(given: Any, value: Any, schema: Schema, root: Schema) -> bool:
    others = value.keys() - schema.get("properties", {}).keys() if type(value) is dict else ()
    return all(_fits(given, value[name], root) for name in others)


def _required(given: Any, value: Any, *_: Schema) -> bool:
    return type(value) is not dict or all(map(value.__contains__, given))


def _items(given: Any, value: Any, _: Schema, root: Schema) -> bool:
    return type(value) is not list or all(_fits(given, item, root) for item in value)


def _enum(given: Any, value: Any, *_: Schema) -> bool:
    # Python takes True for 1, and JSON does not.
    kind = type(value)
    is_scalar = type(given) is list and kind not in (list, dict)
    return is_scalar and any(type(option) is kind and option == value for option in given)


def _reference(given: Any, value: Any, _: Schema, root: Schema) -> bool:
    local = _LOCAL.fullmatch(given)
    return local is not None and _fits(root[local[1]][local[2]], value, root)


def _bound(holds: Callable[[Any, Any], bool]) -> _Check:
    return lambda given, value, *_: type(value) not in (int, float) or holds(value, given)


def _size(kind: type[Sized], holds: Callable[[Any, Any], bool]) -> _Check:
    return lambda given, value, *_: type(value) is not kind or holds(len(value), given)


_CHECKS: Final[Mapping[str, _Check]] = {
    "$schema": lambda given, _, schema, root: schema is root and bool(_DIALECT.search(given)),
    "$ref": _reference,
    "type": _type,
    "properties": _properties,
    "additionalProperties": _others,
    "required": _required,
    "items": _items,
    "enum": _enum,
    "const": lambda given, value, *_: _enum([given], value),
    "anyOf": lambda given, value, _, root: any(_fits(one, value, root) for one in given),
    "allOf": lambda given, value, _, root: all(_fits(one, value, root) for one in given),
    "minimum": _bound(operator.ge),
    "maximum": _bound(operator.le),
    "exclusiveMinimum": _bound(operator.gt),
    "exclusiveMaximum": _bound(operator.lt),
    "minLength": _size(str, operator.ge),
    "maxLength": _size(str, operator.le),
    "minItems": _size(list, operator.ge),
    "maxItems": _size(list, operator.le),
}
