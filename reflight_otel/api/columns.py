"""A span as a whole row: itself, and the typed columns that people query."""

import os

from reflight_otel.analysis.readings import interpret, place_of
from reflight_otel.api.notices import notify
from reflight_otel.api.rows import row_of
from reflight_otel.providers.prices import Prices
from reflight_otel.schemas.span import Span
from reflight_otel.store.cells import Row


def full_row(span: Span, prices: Prices | None) -> Row:
    """Needs no request of a model call, so a line is folded without the lines before it."""
    if span.run_id is None:
        return row_of(span, {})
    try:
        derived, reading = interpret(span, prices)
        return row_of(span, derived) | reading
    except Exception as error:
        # One body that trips a reader must not block the journal behind it for ever.
        if os.environ.get("REFLIGHT_DEBUG"):
            raise
        notify(f"stored span {span.span_id} whole, but could not interpret it: {error!r}")
        return row_of(span, {}) | place_of(span)
