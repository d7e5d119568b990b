"""The neutral message model: what a model was asked and what it said, whoever served it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias


@dataclass(frozen=True, slots=True)
class Text:
    content: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    content: str


@dataclass(frozen=True, slots=True)
class ToolRequest:
    """The model asks the program to run a tool."""

    id: str | None
    name: str
    arguments: Any
    """Parsed JSON, or the model's text where that is not valid JSON."""


@dataclass(frozen=True, slots=True)
class ToolResult:
    """The program reports what a tool returned."""

    id: str | None
    name: str | None
    content: Any
    is_error: bool = False


@dataclass(frozen=True, slots=True)
class Media:
    """An image, sound or file, given by exactly one of `data` (base64), `uri` and `file_id`."""

    modality: str
    mime_type: str | None = None
    data: str | None = None
    uri: str | None = None
    file_id: str | None = None


@dataclass(frozen=True, slots=True)
class Other:
    """A part with no neutral meaning, such as a tool that the provider ran itself."""

    type: str
    content: Any


Part: TypeAlias = Text | Reasoning | ToolRequest | ToolResult | Media | Other


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    """`system`, `user`, `assistant` or `tool`."""
    parts: tuple[Part, ...]
    finish_reason: str | None = None
    """On an answer: `stop`, `length`, `tool_call`, `content_filter`, `error`, or as given."""

    @property
    def text(self) -> str:
        return "".join(part.content for part in self.parts if isinstance(part, Text))


@dataclass(frozen=True, slots=True)
class ToolDefinition:
    """A tool that the program offers to run."""

    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    """A JSON Schema."""


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. None means that the response does not say."""

    input_tokens: int | None = None
    """Cached tokens included."""
    output_tokens: int | None = None
    """Reasoning included."""
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None

    # The rest matters only to the price. Each count is part of one of those above.
    cache_write_1h_tokens: int | None = None
    input_audio_tokens: int | None = None
    """Those that were not read from the cache."""
    output_audio_tokens: int | None = None
    output_image_tokens: int | None = None
    web_searches: int | None = None
    """Searches that the provider ran, and bills apart from tokens."""
    service_tier: str | None = None
    """Such as `flex`, `priority` or `fast`. None at the standard price."""


@dataclass(frozen=True, slots=True)
class ModelRequest:
    model: str | None = None
    messages: tuple[Message, ...] = ()
    """System instructions come first, as `system` messages, wherever the wire format has them."""
    tools: tuple[ToolDefinition, ...] = ()
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """By their `gen_ai.request.*` names without that prefix: `temperature`, `max_tokens`, …"""


@dataclass(frozen=True, slots=True)
class ModelResponse:
    id: str | None = None
    model: str | None = None
    choices: tuple[Message, ...] = ()
    usage: Usage = Usage()
    error: str | None = None
    """The provider's message, from an error body or from an error inside a stream."""

    @property
    def text(self) -> str:
        return self.choices[0].text if self.choices else ""

    @property
    def tool_requests(self) -> tuple[ToolRequest, ...]:
        parts = (part for choice in self.choices for part in choice.parts)
        return tuple(part for part in parts if isinstance(part, ToolRequest))
