"""Masks a value in the codec's JSON, so that it can still be rebuilt."""

import json
from base64 import b64decode, b64encode
from typing import Any

from reflight_otel.capture.redaction import streams
from reflight_otel.capture.redaction.bodies import decoded, encoded, mask_body
from reflight_otel.capture.redaction.scan import Scan, is_json
from reflight_otel.schemas.values import TAG

_STRUCTURE = (TAG, "class", "bases", "factory", "zone", "zone_name", "set")
_PARSED = ("int", "float", "complex", "decimal", "uuid", "date", "datetime", "time")
_WITH_FIELDS = ("pydantic", "dataclass", "namedtuple", "namespace")
_IN_BASE64 = {"bytes": "value", "bytearray": "value", "str": "exact"}
_SIGNS_OF_BASE64 = (b'"bytes"', b'"bytearray"', b'"exact"')


def mask_value(scan: Scan, data: bytes) -> bytes:
    """One value, or a generator's items, one to a line."""
    has_items = b"\n" in data.rstrip()
    if not (has_items or scan.plan.suspects_bytes(data) or _holds_base64(data)):
        return data
    text = decoded(data)
    if not has_items or is_json(text):
        return encoded(_one(scan, text))
    text = streams.mask_stream(scan, text, deltas_only=True)
    return encoded("\n".join(_one(scan, line) for line in text.split("\n")))


def _holds_base64(data: bytes) -> bool:
    return TAG.encode() in data and any(sign in data for sign in _SIGNS_OF_BASE64)


def _one(scan: Scan, text: str) -> str:
    if f'"{TAG}"' not in text:
        if not scan.plan.suspects(text):
            return text
        return scan.json(text) if is_json(text) else scan.text(text)
    before = scan.count
    try:
        masked = _node(scan, json.loads(text))
    except (ValueError, TypeError, KeyError, RecursionError):  # Not the codec's own, then.
        return scan.text(text)
    if scan.count == before:
        return text
    return json.dumps(masked, ensure_ascii=False, separators=(",", ":"))


def _node(scan: Scan, node: Any) -> Any:
    if isinstance(node, str):
        return scan.text(node)
    if isinstance(node, list):
        return [_node(scan, item) for item in node]
    if not isinstance(node, dict):
        return node
    if TAG in node:
        return _tagged(scan, node)
    return {scan.text(key): _field(scan, key, item) for key, item in node.items()}


def _field(scan: Scan, key: str, item: Any) -> Any:
    if type(item) is int and scan.plan.pii:  # It may be a card's number, which its key tells.
        return next(iter(json.loads(scan.json(json.dumps({key: item}))).values()))
    return _node(scan, item)


def _tagged(scan: Scan, node: dict[str, Any]) -> Any:
    tag, value = node[TAG], node.get("value")
    if tag == "enum":  # Its members are in the source, and are found by name.
        return node
    if tag in _PARSED:  # A masked date would not parse, so it becomes a string.
        masked = scan.text(str(value))
        return node if masked == str(value) else masked
    if key := _IN_BASE64.get(tag):
        data = b64encode(mask_body(scan, b64decode(node[key]))).decode()
        return {**node, **({"value": _node(scan, value)} if key != "value" else {}), key: data}
    kept = dict(node)
    for name, item in node.items():
        has_fields = name == "state" or (name == "value" and tag in _WITH_FIELDS)
        if has_fields and isinstance(item, dict) and TAG not in item:
            kept[name] = {field: _field(scan, field, each) for field, each in item.items()}
        elif name not in _STRUCTURE:
            kept[name] = _node(scan, item)
    return kept
