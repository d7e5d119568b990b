"""Which HTTP traffic is recorded, and which parts of it may be stored."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from urllib.parse import SplitResult, parse_qsl, urlencode, urlsplit

from reflight_otel.capture.settings import Settings

# A provider's other endpoints, such as files and audio, are known by the SDK that calls them.
_MODEL_SDK = re.compile(
    r"(?i)\b((async)?(azure)?openai|(async)?anthropic\w*|(async)?groq)/python"
    r"|google-genai-sdk|ollama-python|mistral-client|^agents/python|^pydantic-ai/"
)
_PROVIDER_PATH = re.compile(
    r"/v1/(audio/(transcriptions|translations|speech)|images/(generations|edits|variations)"
    r"|moderations|messages/count_tokens)$"
)
_GIVES_CREDENTIALS = re.compile(r"(?i)/(oauth2?|token|auth_tokens|client_secrets)(/|$)")

_KEPT_HEADER = re.compile(
    r"content-(type|length|disposition|language|range)|transfer-encoding|cache-control|date|etag"
    r"|server|last-modified|location|retry-after(-ms)?|x-should-retry|[\w-]*request-?id"
    r"|(x|anthropic)-ratelimit-[\w-]+|openai-(model|processing-ms|version|poll-after-ms)"
    r"|x-goog-upload-(url|status|chunk-granularity)|x-litellm-(response-cost|model-id)"
)
_NEVER_KEPT = re.compile(r"cookie|authorization|api-?key")
_URL_HEADERS = ("location", "x-goog-upload-url")
_MODEL_PARAMETERS = ("alt", "$alt", "api-version", "beta")
# A masked value takes no part in matching, so `keyword`, `author` and `page_token` must stay.
_SECRET_PARAMETER = re.compile(
    r"(?i)^(key|token|pwd|auth|authorization|sig|code|jwt|appid|session_?id)$"
    r"|(api|access|private|subscription|auth|app|client|consumer|license|security|refresh|bearer"
    r"|session|id)[-_.]?(key|token)(_?id)?$|secret|passw|signature|credential"
)
_MASK = "REDACTED"


def is_other_traffic(url: SplitResult, user_agent: str, hosts: tuple[str, ...]) -> bool:
    """Whether to record a request that is not a model call."""
    if any(_names_host(pattern, url) for pattern in hosts):
        return True
    if _GIVES_CREDENTIALS.search(url.path):
        return False
    return bool(_MODEL_SDK.search(user_agent) or _PROVIDER_PATH.search(url.path))


def _names_host(pattern: str, url: SplitResult) -> bool:
    pattern = pattern.lower().rpartition("://")[2].partition("/")[0]
    port = url.port or (443 if url.scheme == "https" else 80)
    return any(
        fnmatchcase(name, pattern) for name in (url.hostname or "", f"{url.hostname}:{port}")
    )


@lru_cache(maxsize=256)
def without_credentials(url: SplitResult, *, model_call: bool = False) -> SplitResult:
    """A model call's query says nothing that matching needs, so there only known values stay."""

    def is_kept(name: str) -> bool:
        return name in _MODEL_PARAMETERS if model_call else not _SECRET_PARAMETER.search(name)

    pairs = parse_qsl(url.query, keep_blank_values=True, errors="surrogateescape")
    kept = [(name, value if is_kept(name) else _MASK) for name, value in pairs]
    query = urlencode(sorted(kept, key=lambda pair: pair[0]), errors="surrogateescape")
    return url._replace(netloc=url.netloc.rpartition("@")[2], query=query, fragment="")


def kept_headers(headers: Iterable[tuple[str, str]], settings: Settings) -> list[tuple[str, str]]:
    """The stored body is decoded, so what describes its encoding goes."""
    pairs = [(name.lower(), value) for name, value in headers]
    encoded = any(name == "content-encoding" for name, _ in pairs)
    kept = []
    for name, value in pairs:
        if not _is_kept(name, settings.headers):
            continue
        if name in _URL_HEADERS:
            kept.append((name, _safe_url(value)))
        elif not (encoded and name in ("content-length", "content-encoding")):
            kept.append((name, value))
    return kept


@lru_cache(maxsize=1024)
def _is_kept(name: str, asked_for: tuple[str, ...]) -> bool:
    wanted = _KEPT_HEADER.fullmatch(name) or any(fnmatchcase(name, p.lower()) for p in asked_for)
    return bool(wanted) and not _NEVER_KEPT.search(name)


def _safe_url(text: str) -> str:
    try:
        return without_credentials(urlsplit(text)).geturl()
    except ValueError:
        return ""
