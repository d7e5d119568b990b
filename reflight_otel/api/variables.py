"""The environment variables that an agent needs in order to start, and a replay does not have.

A recording keeps their names only. A replay sets the missing ones to placeholders. A secret's
is its mask, so whatever the program builds from it comes out as it was recorded.
"""

import os
import re
from collections.abc import Mapping
from functools import lru_cache

from reflight_otel.capture.redaction.environment import is_secret_name, is_secret_value
from reflight_otel.capture.redaction.shapes import SECRET
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind
from reflight_otel.schemas.span import Recording

_SECRET = re.compile(r"(?!REFLIGHT_|OTEL_)[A-Z][A-Z0-9_]*_(API_KEY|API_TOKEN|AUTH_TOKEN)")
NOWHERE = "http://replay.invalid"
_SETTINGS = {
    "OPENAI_BASE_URL": f"{NOWHERE}/v1",
    "OPENAI_API_BASE": f"{NOWHERE}/v1",
    "ANTHROPIC_BASE_URL": NOWHERE,
    "AZURE_OPENAI_ENDPOINT": NOWHERE,
    "GOOGLE_GEMINI_BASE_URL": NOWHERE,
    "OPENAI_API_VERSION": "2024-10-21",
}
_KEY_OF_FAMILY = {
    "openai": "OPENAI_API_KEY",
    "anthropic": "ANTHROPIC_API_KEY",
    "gemini": "GEMINI_API_KEY",
}
_MODEL_KEY = re.compile(
    "(AZURE_)?OPENAI_|ANTHROPIC_|GEMINI_|GOOGLE_API_|GROQ_|DEEPSEEK_|MISTRAL_|OPENROUTER_"
)
_OTHER_SECRET = re.compile(r"(?!REFLIGHT_|OTEL_|PYTHON|LD_|DYLD_)[A-Za-z][A-Za-z0-9_]*")


def names_set(environment: Mapping[str, str] = os.environ) -> list[str]:
    """A name such as `USE_AUTH` counts only if its value is masked: it may be a mere switch."""
    return sorted(
        name
        for name in environment
        if _may_be_set(name)
        and (value := environment.get(name, "").strip())
        and (_is_needed(name) or is_secret_value(value))
    )


def _is_needed(name: str) -> bool:
    return name in _SETTINGS or _SECRET.fullmatch(name) is not None


@lru_cache(maxsize=4096)
def _may_be_set(name: str) -> bool:
    """A recording is untrusted, so it cannot have just any variable set."""
    return _is_needed(name) or bool(_OTHER_SECRET.fullmatch(name) and is_secret_name(name))


def placeholders(recording: Recording, *, models_only: bool) -> dict[str, str]:
    """`models_only` is for live tools, whose real keys may yet be loaded from a file."""
    recorded = (span.json(attr.RUN_VARIABLES, []) for span in recording.spans if not span.is_call)
    names = {name for listed in recorded for name in listed if _may_be_set(str(name))}
    if not any(_MODEL_KEY.match(name) and name not in _SETTINGS for name in names):
        apis = {span.text(attr.CALL) or "" for span in recording.calls if span.kind == Kind.LLM}
        names |= {_KEY_OF_FAMILY.get(api.partition(".")[0], "") for api in apis} - {""}
    return {
        name: _SETTINGS.get(name, SECRET)
        for name in sorted(names)
        if not os.environ.get(name) and (_MODEL_KEY.match(name) or not models_only)
    }
