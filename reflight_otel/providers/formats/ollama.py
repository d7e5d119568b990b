"""Ollama's own chat and generate APIs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from reflight_otel.providers.formats.openai_chat import Chat, Choice
from reflight_otel.providers.reader import last_string, text_parts
from reflight_otel.providers.wire import Document, array, count, mapping, string
from reflight_otel.schemas.messages import Media, Message, ModelResponse, Part, Usage


class OllamaChat(Chat):
    parameter_names: ClassVar[Mapping[str, str]] = {
        "num_predict": "max_tokens",
        "stop": "stop_sequences",
    }

    def recognises(self, document: Document) -> bool:
        return super().recognises(document) and "role" in mapping(self.turns(document)[0])

    def message(self, turn: Any) -> Message:
        message = super().message(turn)
        images = [Media("image", data=i) for i in array(mapping(turn).get("images")) if string(i)]
        return replace(message, parts=(*message.parts, *images)) if images else message

    def settings(self, document: Document) -> Document:
        return {**mapping(document.get("options")), "stream": document.get("stream", True)}

    def response(self, documents: list[Document]) -> ModelResponse:
        lines = [line for line in documents if "message" in line or "response" in line]
        if not lines:
            return ModelResponse()
        choice, last = Choice(), lines[-1]
        for line in lines:
            generated = {"content": line.get("response"), "thinking": line.get("thinking")}
            choice.add(mapping(line.get("message")) or generated, whole=True)
        choice.reason = string(last.get("done_reason")) or ("stop" if last.get("done") else None)
        usage = Usage(count(last.get("prompt_eval_count")), count(last.get("eval_count")))
        return ModelResponse(None, last_string(lines, "model"), (choice.message(),), usage)


class OllamaGenerate(OllamaChat):
    def system(self, document: Document) -> tuple[Part, ...]:
        return text_parts(document.get("system"))

    def turns(self, document: Document) -> Sequence[Any]:
        if "prompt" not in document:
            return ()
        return [{"role": "user", "content": document["prompt"], "images": document.get("images")}]
