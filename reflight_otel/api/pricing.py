"""The prices that a fold uses, and what happens to stored calls when they change."""

import hashlib
import os
from functools import cached_property
from pathlib import Path

from reflight_otel.api.columns import full_row
from reflight_otel.api.notices import notify
from reflight_otel.api.rows import span_of
from reflight_otel.providers.list_prices import ListPrices
from reflight_otel.providers.prices import Prices, load_prices
from reflight_otel.schemas.errors import ReflightError
from reflight_otel.schemas.layout import Layout
from reflight_otel.store import reads, writes
from reflight_otel.store.database import Connection
from reflight_otel.store.migrations import get_meta, set_meta


class Pricing:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._listed = ListPrices()

    @cached_property
    def prices(self) -> Prices | None:
        """None while the user's file is unusable: list prices might be the wrong ones."""
        try:
            return load_prices(self._layout, self._listed)
        except ReflightError as error:
            notify(f"{str(error).rstrip('.')}. New costs are unknown until that is mended")
            return None

    @cached_property
    def _stamp(self) -> str:
        named = os.path.expanduser(os.environ.get("REFLIGHT_PRICES", ""))
        path = Path(named) if named else self._layout.root / "prices.json"
        try:
            return hashlib.sha256(path.read_bytes()).hexdigest()
        except OSError:
            return "unreadable" if named or os.path.lexists(path) else "none"

    def recall_rates(self, connection: Connection) -> None:
        if saved := get_meta(connection, "rates"):
            self._listed.restore(saved)

    def remember_rates(self, connection: Connection) -> None:
        if self._listed.has_news:
            set_meta(connection, "rates", self._listed.saved())

    def has_changed(self, connection: Connection) -> bool:
        return (get_meta(connection, "prices") or "none") != self._stamp

    def price_unknown_calls(self, connection: Connection) -> set[str]:
        """Fill in costs that were unknown. A known cost never changes. Returns the runs touched."""
        set_meta(connection, "prices", self._stamp)
        touched, count = set[str](), 0
        for page in reads.unpriced_rows(connection):
            rows = (full_row(span_of(row, {}), self.prices) for row in page)
            priced = [row for row in rows if row.get("cost_usd") is not None]
            writes.set_costs(connection, priced)
            touched.update(row["run_id"] for row in priced)
            count += len(priced)
        if count:
            notify(
                f"the prices changed; earlier calls of unknown cost that now have one: {count:,}"
            )
        return touched
