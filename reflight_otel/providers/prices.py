"""What a call cost: by the user's prices, else by the published ones, else unknown."""

import os
import time
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from reflight_otel.providers.list_prices import ListPrices
from reflight_otel.providers.model_names import forms
from reflight_otel.providers.price_file import read_price_file
from reflight_otel.providers.rates import Rates
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.messages import Usage


class Prices:
    def __init__(
        self, own: Mapping[str, Rates] | None = None, listed: ListPrices | None = None
    ) -> None:
        """`own` holds the user's rates, by lower-case model name."""
        self._own = own or {}
        self._listed = listed or ListPrices()

    def cost(
        self, provider: str | None, model: str | None, usage: Usage, at_ns: int | None = None
    ) -> float | None:
        """In USD, at the prices in force at `at_ns` or now. None if a price or count is unknown."""
        rates = self._rates(provider, model, usage, at_ns)
        return rates.cost(usage) if rates else None

    def knows(self, provider: str | None, model: str | None) -> bool:
        return self._rates(provider, model, Usage(), None) is not None

    def choose(self, provider: str | None, served: str | None, requested: str | None) -> str | None:
        """The name to price a call by. A user's price for an alias or deployment wins too."""
        for model in (served, requested):
            if model and self._own_rates(provider, model):
                return model
        # Another model's price would be a guess, so the requested name is used only alone.
        return served or requested

    def _rates(
        self, provider: str | None, model: str | None, usage: Usage, at_ns: int | None
    ) -> Rates | None:
        if not model:
            return None
        when = time.time_ns() if at_ns is None else at_ns
        return self._own_rates(provider, model) or self._listed.rates(
            provider, model, usage.service_tier, usage.input_tokens or 0, when
        )

    def _own_rates(self, provider: str | None, model: str) -> Rates | None:
        if not self._own:
            return None
        return next((self._own[n] for n in _names(provider, model) if n in self._own), None)


@lru_cache(maxsize=1024)
def _names(provider: str | None, model: str) -> list[str]:
    return forms(f"{provider}/{model}" if provider else model)


def load_prices(layout: Layout, listed: ListPrices | None = None) -> Prices:
    """With the file that REFLIGHT_PRICES names, or else the store's prices.json if it has one."""
    if named := os.environ.get("REFLIGHT_PRICES"):
        return Prices(read_price_file(Path(os.path.expanduser(named))), listed)
    default = layout.root / "prices.json"
    return Prices(read_price_file(default) if os.path.lexists(default) else None, listed)
