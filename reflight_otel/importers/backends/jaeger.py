"""Jaeger, by the JSON API of its query service. It gives a trace whole, in one answer."""

from typing import Any

from reflight_otel.importers.backends import as_otlp
from reflight_otel.importers.backends.client import Client
from reflight_otel.schemas.errors import ReflightError
from reflight_otel.schemas.span import Span


def fetch(client: Client, trace_id: str, project: str | None) -> list[Span]:
    if project:
        raise ReflightError("Jaeger has no projects; leave out --project")
    # Without `raw`, Jaeger may shift times and give new ids to spans that it got twice.
    answer = client.get(f"api/traces/{trace_id}", raw="true") or {"data": None}
    return [
        _span(item, trace["processes"].get(item.get("processID")) or {})
        for trace in answer["data"] or ()
        for item in trace["spans"]
    ]


def _span(item: dict[str, Any], process: dict[str, Any]) -> Span:
    tags, references = _tags(item.get("tags")), item.get("references") or []
    parent = next(
        (r for r in references if r["refType"] == "CHILD_OF" and r["traceID"] == item["traceID"]),
        None,
    )
    tags.pop("internal.span.format", None)
    marks = (tags.pop("error", None), tags.pop("otel.status_code", None))
    failed = any(mark in (True, "true", "ERROR") for mark in marks)
    fields = {
        **_ids(item),
        "parentSpanId": _ids(parent)["spanId"] if parent else "",
        "name": item["operationName"],
        "kind": as_otlp.kind(tags.pop("span.kind", None)),
        "startTimeUnixNano": int(item["startTime"]) * 1000,
        "endTimeUnixNano": (int(item["startTime"]) + int(item["duration"])) * 1000,
        "status": as_otlp.status(failed, tags.pop("otel.status_description", None)),
        "attributes": as_otlp.pairs(tags),
        "events": [_event(log) for log in item.get("logs") or ()],
        "links": [_ids(reference) for reference in references if reference is not parent],
    }
    resource = {"service.name": process.get("serviceName"), **_tags(process.get("tags"))}
    return as_otlp.read_span(fields, resource)


def _ids(holder: dict[str, Any]) -> dict[str, str]:
    """Jaeger leaves out leading zeros."""
    return {"traceId": holder["traceID"].zfill(32), "spanId": holder["spanID"].zfill(16)}


def _tags(tags: list[dict[str, Any]] | None) -> dict[str, Any]:
    return {tag["key"]: tag.get("value") for tag in tags or ()}


def _event(log: dict[str, Any]) -> dict[str, Any]:
    fields = _tags(log.get("fields"))
    return {
        "name": str(fields.pop("event", "log")),
        "timeUnixNano": int(log["timestamp"]) * 1000,
        "attributes": as_otlp.pairs(fields),
    }
