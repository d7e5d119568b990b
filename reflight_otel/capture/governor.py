"""Limits on a run, and the policy that enforces them while it records."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn

from reflight_otel.capture import codec
from reflight_otel.capture.limits import Governor
from reflight_otel.capture.policy import Call, Delivery, Ended, Ticket
from reflight_otel.capture.recorder import Recorder
from reflight_otel.capture.relay import Given, Relay
from reflight_otel.capture.run import Ending, Run
from reflight_otel.providers.apis import API_BY_ID
from reflight_otel.providers.hosts import provider_at
from reflight_otel.providers.prices import Prices
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.attributes import Kind, Outcome, RunStatus
from reflight_otel.schemas.errors import GovernorKill, ReflightError
from reflight_otel.schemas.messages import Usage

_BYTES_PER_TOKEN = 4
_NAMES_DEPLOYMENTS = "azure.ai.openai"


class _Tap(Ticket):
    """Hands over a call's whole answer when it has ended."""

    def __init__(self, done: Callable[[list[Delivery]], None]) -> None:
        self._done = done
        self._deliveries: list[Delivery] = []

    def report(self, delivery: Delivery) -> None:
        self._deliveries.append(delivery)
        if isinstance(delivery, Ended):
            self._done(self._deliveries)


@dataclass(slots=True)
class _Spent:
    llm_calls: int = 0
    tokens: int = 0
    cost: float = 0.0
    unpriced: str | None = None


class GovernedRecorder(Recorder):
    """Limits are checked before each call, so the calls in flight may overshoot them."""

    def __init__(self, run: Run, limits: Governor, load_prices: Callable[[], Prices]) -> None:
        super().__init__(run)
        self._limits = limits
        self._load_prices = load_prices
        self._prices: Prices | None = None
        self._lock = threading.RLock()
        self._spent = _Spent()
        self._last_tool, self._repeats = ("", b""), 0
        self._cache: dict[tuple[str, bytes], list[Delivery]] = {}

    def admit(self, call: Call) -> Ticket:
        with self._lock:
            if self.kill:
                self._stop(self.kill.rule, str(self.kill))
            if call.kind == Kind.LLM:
                self._admit_model_call(call)
                return Relay(_Tap(lambda answer: self._count(call, answer)), self.start(call))
            if call.kind == Kind.TOOL:
                return self._admit_tool_call(call)
        return self.start(call)

    def _stop(self, rule: str, reason: str) -> NoReturn:
        """Latched: every later call raises it again, and the run ends as killed."""
        self.kill = self.kill or GovernorKill(reason, rule)
        self.run.forced = Ending(status=RunStatus.KILLED, error=codec.encode(self.kill).data)
        self.open()
        if self.on_kill:
            self.on_kill()
        raise GovernorKill(reason, rule)

    def _admit_model_call(self, call: Call) -> None:
        limits, spent = self._limits, self._spent
        if limits.max_cost_usd is not None:
            self._require_a_price(call)
            if spent.cost >= limits.max_cost_usd:
                cap = f"the cap is ${limits.max_cost_usd:g}"
                self._stop("max_cost", f"the run has cost ${spent.cost:.4g}, and {cap}")
        if limits.max_total_tokens is not None and spent.tokens >= limits.max_total_tokens:
            cap = f"the cap is {limits.max_total_tokens:,}"
            self._stop("max_tokens", f"the run has used {spent.tokens:,} tokens, and {cap}")
        if limits.max_llm_calls is not None and spent.llm_calls >= limits.max_llm_calls:
            self._stop("max_llm_calls", f"the run has made its {spent.llm_calls:,} model calls")
        spent.llm_calls += 1

    def _require_a_price(self, call: Call) -> None:
        try:
            self._prices = self._prices or self._load_prices()
        except ReflightError as error:
            self._stop("unpriced", f"a cost cap needs prices: {error}")
        provider, model = _provider(call), str(call.attributes.get(attr.MODEL, ""))
        # A deployment's name says nothing of its model, which only the first answer tells.
        known = provider == _NAMES_DEPLOYMENTS or self._prices.knows(provider, model)
        if unpriced := self._spent.unpriced or (None if known else model or "this model"):
            self._stop(
                "unpriced",
                f"a cost cap is set, but {unpriced} has no known price. Give one, in USD per "
                "million tokens, in the store's prices.json or the file that REFLIGHT_PRICES "
                f'names: {{"{unpriced}": {{"input": 1.0, "output": 4.0}}}}',
            )

    def _count(self, call: Call, answer: list[Delivery]) -> None:
        limits = self._limits
        body = b"".join(piece for piece in answer if isinstance(piece, bytes))
        if not body or (limits.max_cost_usd is None and limits.max_total_tokens is None):
            return
        response = API_BY_ID[call.name].read_response(body, "")
        usage = response.usage
        if usage.input_tokens is None and not response.choices:
            return  # An error costs nothing.
        if usage.input_tokens is None:
            self.note("a model's answer gave no usage, so the governor estimates it from its size.")
            said = sum(len(repr(choice.parts)) for choice in response.choices)
            usage = Usage(len(call.body) // _BYTES_PER_TOKEN, said // _BYTES_PER_TOKEN)
        usage = replace(usage, output_tokens=usage.output_tokens or 0)
        with self._lock:
            self._spent.tokens += (usage.input_tokens or 0) + (usage.output_tokens or 0)
            if self._prices:
                self._add_cost(self._prices, call, response.model, usage)

    def _add_cost(self, prices: Prices, call: Call, served: str | None, usage: Usage) -> None:
        provider, requested = _provider(call), str(call.attributes.get(attr.MODEL, ""))
        costs = (
            prices.cost(provider, model, usage)
            for model in (prices.choose(provider, served, requested), requested)
        )
        if (cost := next((cost for cost in costs if cost is not None), None)) is None:
            self._spent.unpriced = served or requested
        self._spent.cost += cost or 0.0

    def _admit_tool_call(self, call: Call) -> Ticket:
        key = (call.name, codec.canonical(call.body))
        self._repeats = self._repeats + 1 if key == self._last_tool else 1
        self._last_tool = key
        if (most := self._limits.loop_breaker) and self._repeats > most:
            reason = f"tool {call.name} was called {most} times in a row with the same arguments"
            self._stop("loop_breaker", reason)
        if not self._limits.cache_tool_calls:
            return self.start(call)
        if cached := self._cache.get(key):
            served = replace(call, attributes={**call.attributes, attr.SERVED: 1})
            return Relay(Given(*cached), self.start(served))
        return Relay(_Tap(lambda answer: self._remember(key, answer)), self.start(call))

    def _remember(self, key: tuple[str, bytes], answer: list[Delivery]) -> None:
        """Never an error, nor a result that could come back only as a stand-in."""
        ended = answer[-1]
        if isinstance(ended, Ended) and ended.outcome == Outcome.COMPLETE and not ended.attributes:
            self._cache[key] = answer


def _provider(call: Call) -> str:
    return provider_at(str(call.attributes.get(attr.HTTP_URL, "")), call.name)
