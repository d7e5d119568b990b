"""The arithmetic of a price, the same for a user's rates and the bundled ones."""

from dataclasses import dataclass

from reflight_otel.schemas.messages import Usage


@dataclass(frozen=True, slots=True)
class Rates:
    """USD per million tokens. A class without a rate is priced as the wider class that holds it."""

    input: float
    output: float | None = None
    """None for a model that writes nothing, such as an embedding model."""
    cache_read: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = None
    input_audio: float | None = None
    output_audio: float | None = None
    output_image: float | None = None
    output_reasoning: float | None = None
    per_search: float = 0.0
    per_request: float = 0.0

    def cost(self, usage: Usage) -> float | None:
        """None when a count or a rate that the answer depends on is missing."""
        if usage.input_tokens is None:
            return None
        if self.output and usage.output_tokens is None:
            return None
        if self.output is None and usage.output_tokens:
            return None
        written = usage.cache_write_tokens or 0
        lasting = min(usage.cache_write_1h_tokens or 0, written)
        inputs = _priced_once(
            usage.input_tokens,
            self.input,
            (usage.cache_read_tokens, self.cache_read),
            (lasting, self.cache_write if self.cache_write_1h is None else self.cache_write_1h),
            (written - lasting, self.cache_write),
            (usage.input_audio_tokens, self.input_audio),
        )
        outputs = _priced_once(
            usage.output_tokens or 0,
            self.output or 0.0,
            (usage.output_audio_tokens, self.output_audio),
            (usage.output_image_tokens, self.output_image),
            (usage.reasoning_tokens, self.output_reasoning),
        )
        fees = (usage.web_searches or 0) * self.per_search + self.per_request
        return (inputs + outputs) / 1e6 + fees


def _priced_once(tokens: int, rate: float, *classes: tuple[int | None, float | None]) -> float:
    """Each class with a rate of its own is taken out of `tokens`; the rest are at `rate`."""
    amount = 0.0
    for some, own_rate in classes:
        if some and own_rate is not None:
            amount += some * own_rate
            tokens -= some
    return amount + max(tokens, 0) * rate
