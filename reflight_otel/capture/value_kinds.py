"""The standard library's value types: one row each."""

import datetime as dt
import pathlib
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID
from zoneinfo import ZoneInfo

from reflight_otel.schemas.values import PAIRS

Node: TypeAlias = dict[str, Any]
Convert: TypeAlias = Callable[[Any], Any]


class ValueKind(NamedTuple):
    tag: str
    type: type
    encode: Callable[[Any, Convert], Node]
    decode: Callable[[Node, Convert], Any]


def _scalar(tag: str, cls: type, write: Convert = str, read: Convert | None = None) -> ValueKind:
    parse = read or cls
    return ValueKind(tag, cls, lambda v, _: {"value": write(v)}, lambda n, _: parse(n["value"]))


def _binary(tag: str, cls: type) -> ValueKind:
    return _scalar(tag, cls, lambda v: b64encode(v).decode(), lambda text: cls(b64decode(text)))


def _collection(tag: str, cls: type) -> ValueKind:
    return ValueKind(
        tag, cls, lambda v, each: {"value": each(list(v))}, lambda n, each: cls(each(n["value"]))
    )


def _mapping(tag: str, cls: type) -> ValueKind:
    return ValueKind(
        tag, cls, lambda v, each: {"value": each(dict(v))}, lambda n, each: cls(each(n["value"]))
    )


def _write_moment(value: dt.datetime | dt.time, _: Convert) -> Node:
    node: Node = {"value": value.isoformat()}
    if isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
        node["zone"] = value.tzinfo.key
    elif (offset := value.utcoffset()) is not None:
        name = value.tzname()
        node.update({"zone_name": name} if name != dt.timezone(offset).tzname(None) else {})
    return {**node, "fold": 1} if value.fold else node


def _moment(tag: str, cls: type[dt.datetime] | type[dt.time]) -> ValueKind:
    def read(node: Node, _: Convert) -> Any:
        value = cls.fromisoformat(node["value"]).replace(fold=node.get("fold", 0))
        if "zone" in node:
            return value.replace(tzinfo=ZoneInfo(node["zone"]))
        if node.get("zone_name") and (offset := value.utcoffset()) is not None:
            return value.replace(tzinfo=dt.timezone(offset, node["zone_name"]))
        return value

    return ValueKind(tag, cls, _write_moment, read)


_FACTORIES: dict[str, Any] = {
    str(factory): factory for factory in (None, list, dict, set, int, float, str)
}


def _write_defaultdict(value: defaultdict[Any, Any], each: Convert) -> Node:
    if str(value.default_factory) not in _FACTORIES:
        raise TypeError("its factory cannot be named")
    return {"value": each(dict(value)), "factory": str(value.default_factory)}


_KINDS = (
    # These four are here only for what JSON cannot say: lone surrogates, huge integers, NaN,
    # and keys that are not strings.
    ValueKind(
        "str",
        str,
        lambda v, _: {
            "value": v.encode(errors="replace").decode(),
            "exact": b64encode(v.encode(errors="surrogatepass")).decode(),
        },
        lambda n, _: b64decode(n["exact"]).decode(errors="surrogatepass"),
    ),
    _scalar(
        "int",
        int,
        lambda v: str(v) if v.bit_length() < 2000 else hex(v),
        lambda text: int(text, 0),
    ),
    _scalar("float", float),
    ValueKind(
        PAIRS,
        dict,
        lambda v, each: {"value": [[each(key), each(item)] for key, item in v.items()]},
        lambda n, each: dict(each(n["value"])),
    ),
    _collection("tuple", tuple),
    _collection("set", set),
    _collection("frozenset", frozenset),
    _mapping("ordereddict", OrderedDict),
    _mapping("counter", Counter),
    ValueKind(
        "defaultdict",
        defaultdict,
        _write_defaultdict,
        lambda n, each: defaultdict(_FACTORIES[n["factory"]], each(n["value"])),
    ),
    ValueKind(
        "deque",
        deque,
        lambda v, each: {"value": each(list(v)), "maxlen": v.maxlen},
        lambda n, each: deque(each(n["value"]), n["maxlen"]),
    ),
    ValueKind(
        "namespace",
        SimpleNamespace,
        lambda v, each: {"value": each(vars(v))},
        lambda n, each: SimpleNamespace(**each(n["value"])),
    ),
    _binary("bytes", bytes),
    _binary("bytearray", bytearray),
    _scalar("complex", complex),
    _scalar("decimal", Decimal),
    _scalar("uuid", UUID),
    _scalar("range", range, lambda v: [v.start, v.stop, v.step], lambda parts: range(*parts)),
    _scalar("date", dt.date, dt.date.isoformat, dt.date.fromisoformat),
    _moment("datetime", dt.datetime),
    _moment("time", dt.time),
    _scalar(
        "timedelta",
        dt.timedelta,
        lambda v: [v.days, v.seconds, v.microseconds],
        lambda parts: dt.timedelta(*parts),
    ),
    _scalar("path", pathlib.PosixPath),
    _scalar("pure_posix_path", pathlib.PurePosixPath),
    _scalar("pure_windows_path", pathlib.PureWindowsPath),
)

BY_TYPE = {kind.type: kind for kind in _KINDS}
BY_TAG = {kind.tag: kind for kind in _KINDS}
