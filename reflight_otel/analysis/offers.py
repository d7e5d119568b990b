"""Pairs what a model asked for with the tools that its request declared."""

import json
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Final, TypeAlias

import orjson

from reflight_otel.analysis.rules.evidence import Asked
from reflight_otel.providers import semconv, wire
from reflight_otel.providers.apis import API_BY_ID, Api
from reflight_otel.providers.repeats import TURN_KEYS, Requests
from reflight_otel.schemas.messages import ToolDefinition
from reflight_otel.schemas.payload import Payload
from reflight_otel.store.cells import Row

_QUICKER_WHOLE: Final = 16_384
_Offer: TypeAlias = tuple[Mapping[str, ToolDefinition], bool]
"""The tools by name, and whether they are all that the model was offered."""


class Offers:
    """Takes one run's model calls in order."""

    def __init__(self) -> None:
        self._requests = Requests()
        self._known: dict[str, ToolDefinition] = {}

    def asked(
        self, step: int, row: Row, request: Payload | None, definitions: str | None
    ) -> Iterator[Asked]:
        """`definitions` is the span's `gen_ai.tool.definitions`, for want of a request."""
        tools, is_whole = self._offered(row["call"], request, definitions)
        # A request that continues a conversation on the server need not repeat its tools.
        self._known.update(tools)
        arguments = json.loads(row["requested_arguments"])
        for name, given in zip(row["requested_tools"], arguments, strict=True):
            declared = (tools or self._known).get(name)
            yield Asked(step, name, given, declared, tools if tools and is_whole else None)

    def _offered(
        self, call: str | None, request: Payload | None, definitions: str | None
    ) -> _Offer:
        api = API_BY_ID.get(call or "")
        if api is None or request is None:
            tools = semconv.request_in({semconv.TOOLS: definitions or "[]"}).tools
            return {tool.name: tool for tool in tools}, True
        if request.size < _QUICKER_WHOLE:
            document = wire.mapping(wire.loads(request.data))
        else:
            document = self._requests.read(api, request).document
        settings = {key: value for key, value in document.items() if key not in TURN_KEYS}
        try:
            return _offered_by_text(api.id, orjson.dumps(settings))
        except TypeError:
            return _offered_by(api, settings)


@lru_cache(maxsize=32)
def _offered_by_text(api_id: str, settings: bytes) -> _Offer:
    """An agent declares the same tools in call after call, and in run after run."""
    return _offered_by(API_BY_ID[api_id], orjson.loads(settings))


def _offered_by(api: Api, settings: wire.Document) -> _Offer:
    kinds = (str(tool.get("type")) for tool in wire.objects(settings.get("tools")))
    # A tool search, or a prompt kept by the provider, brings tools that no request lists.
    has_more = "prompt" in settings or any(kind.startswith("tool_search") for kind in kinds)
    return {tool.name: tool for tool in api.declared_tools(settings)}, not has_more
