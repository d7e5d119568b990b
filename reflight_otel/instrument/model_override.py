"""Sends an unmodified agent's requests to another model, before they are recorded or matched."""

import json
import re
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from reflight_otel.capture.scope import Scope
from reflight_otel.instrument.exchanges import Target
from reflight_otel.providers import apis

_IN_PATH = re.compile(
    r"(?<=/openai/deployments/)[^/]+(?=/)"
    r"|(?:(?<=/models/)|(?<=/tunedModels/)|(?<=/endpoints/))[^/]+?(?=(?::|%3[Aa])\w+/?$)"
)
_FRAMING = ("content-length", "transfer-encoding")


def rewritten(model: str | None, target: Target, body: bytes) -> tuple[Target, bytes] | None:
    """None if nothing changes. Embeddings never do: they must fit an index that is built."""
    if not model:
        return None
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return None
    if not isinstance(document, dict):
        return None
    api = apis.classify(target.method, target.url.path, document)
    if api is None or api.operation == "embeddings":
        return None
    segment = quote(model.removeprefix("models/"), safe="@")
    path, in_path = _IN_PATH.subn(lambda _: segment, target.url.path, count=1)
    if document.get("model") != model and ("model" in document or not in_path):
        text = json.dumps({**document, "model": model}, ensure_ascii=False, separators=(",", ":"))
        body = text.encode(errors="backslashreplace")
    elif path == target.url.path:
        return None
    return replace(target, url=target.url._replace(path=path)), body


def in_httpx(scope: Scope, target: Target, request: Any, body: bytes) -> tuple[Target, Any, bytes]:
    """Gives a new request, since a retry sends the old one again."""
    if not (changed := rewritten(scope.settings.model_override, target, body)):
        return target, request, body
    target, body = changed
    headers = [(n, v) for n, v in request.headers.raw if n.decode().lower() not in _FRAMING]
    url, extensions = target.url.geturl(), request.extensions
    new = type(request)(request.method, url, headers=headers, content=body, extensions=extensions)
    return target, new, body


def in_requests(scope: Scope, target: Target, request: Any, pieces: list[bytes]) -> Target:
    """Changes the prepared request, and the pieces that its body was read into."""
    model = scope.settings.model_override
    if not (changed := model and rewritten(model, target, b"".join(pieces))):
        return target
    target, request.body = changed
    request.url, pieces[:] = target.url.geturl(), [request.body]
    request.headers.pop("Transfer-Encoding", None)
    request.headers["Content-Length"] = str(len(request.body))
    return target
