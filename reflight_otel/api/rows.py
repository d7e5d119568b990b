"""A span as a row of the store, and back again exactly."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, Final

import orjson

from reflight_otel.exporters.line_reader import assemble, load, parse_line
from reflight_otel.exporters.lines import dump, head_of, inline
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.errors import FormatError
from reflight_otel.schemas.span import Attributes, Span
from reflight_otel.store.cells import Row, to_json

_COLUMNS: Final = (
    "trace_id",
    "span_id",
    "parent_span_id",
    "name",
    "span_kind",
    "start_ns",
    "end_ns",
    "error",
)
_EXTRAS: Final = ("events", "links", "resource")
_TEXT_COLUMNS: Final = (attr.REQUEST, attr.RESPONSE)


def row_of(span: Span, derived: Attributes) -> Row:
    """The columns that hold the span itself. `derived` attributes show in SQL alone."""
    head = head_of(span)
    row: Row = dict(zip(_COLUMNS, map(head.get, _COLUMNS), strict=True))
    added = {name: value for name, value in derived.items() if name not in span.attributes}
    attributes, row["derived"] = added | head["attributes"], len(added)
    rest: dict[str, Any] = {name: head[name] for name in _EXTRAS if name in head}
    try:
        orjson.dumps((row, rest))
        row["attributes"] = orjson.dumps(attributes).decode()
    except TypeError:  # DuckDB's text cannot hold a lone surrogate, but its escape is ASCII.
        row["attributes"], rest = to_json(attributes), head
    for name, payload in span.payloads.items():
        body = inline(payload)
        if name in _TEXT_COLUMNS and "text" in body:
            row[name] = body["text"]
        else:
            rest.setdefault("payloads", {})[name] = body
    row["rest"] = dump(rest).decode() if rest else None
    return row


def span_of(row: Row, chunk_tables: Mapping[str, Mapping[int, bytes]]) -> Span:
    """A request with a chunk missing is left out, which the span's hashes expose."""
    line: dict[str, Any] = {name: row[name] for name in _COLUMNS}
    line["format"] = attr.FORMAT_VERSION
    line["attributes"] = dict(islice(load(row["attributes"]).items(), row["derived"], None))
    line |= load(row["rest"] or "{}")
    texts = {name: {"text": row[name]} for name in _TEXT_COLUMNS if row[name] is not None}
    line["payloads"] = texts | line.get("payloads", {})
    span = parse_line(line).span
    if row["ranges"] is None:
        return span
    try:
        request = assemble(row["ranges"], chunk_tables.get(row["chunk_table"], {}))
    except FormatError:
        return span
    return replace(span, payloads={attr.REQUEST: request, **span.payloads})
