"""Reads the figures of a transcript's lines, and takes earlier runs out of a session's totals."""

from collections.abc import Iterable, Sequence
from typing import Any, Final

from reflight_otel.importers.claude_code_totals import COUNTS
from reflight_otel.providers import wire
from reflight_otel.providers.wire import Document, count, mapping

_THEIRS: Final = {theirs: ours for ours, (theirs, _) in COUNTS.items()}
_AMOUNTS: Final = ("total_cost_usd", "cost_usd", "costUSD")
_FIGURES: Final = frozenset({*COUNTS, *_THEIRS, *_AMOUNTS, "duration_ms"})


def with_numbers(document: Document, unread: set[str]) -> Document:
    """A figure in quotes becomes a number. The name of one that is none is added to `unread`."""
    read = dict(document)
    for name in _FIGURES.intersection(read):
        given = read[name]
        number = wire.parse(given) if isinstance(given, str) else given
        if type(number) in (int, float) and (name in _AMOUNTS or count(number) is not None):
            read[name] = number
        elif given is not None:
            unread.add(name)
    return read


def with_figures(holder: Document, unread: set[str]) -> Document:
    """A message or a result line, with numbers wherever it has figures."""
    read = dict(with_numbers(holder, unread))
    if isinstance(usage := read.get("usage"), dict):
        read["usage"] = with_numbers(usage, unread)
    if models := mapping(read.get("modelUsage")):
        read["modelUsage"] = {m: with_numbers(mapping(s), unread) for m, s in models.items()}
    return read


def own_share(result: Document, earlier: Document, shown: Sequence[Document]) -> Document:
    """`result` without what `earlier`, the session's last result, had counted already.

    One process's totals run on from turn to turn, and a resumed session's may start again. They
    ran on if they have room for both the earlier totals and the usage that this run has `shown`.
    """
    own, models = dict(result), mapping(result.get("modelUsage"))
    usage, usage_before = mapping(result.get("usage")), mapping(earlier.get("usage"))
    if ran_on := _has_room([usage], [usage_before], shown):
        own["usage"] = _less(usage, usage_before)
    if models:
        before = {name: mapping(s) for name, s in mapping(earlier.get("modelUsage")).items()}
        ran_on = before.keys() <= models.keys() and all(
            _has_room(models.values(), before.values(), spent)
            for spent in (shown, [mapping(own.get("usage"))])
        )
        if ran_on:
            left = {name: _less(spent, before.get(name, {})) for name, spent in models.items()}
            own["modelUsage"] = {name: s for name, s in left.items() if any(_tokens([s]))}
    return _less(own, {name: earlier.get(name) for name in _AMOUNTS}) if ran_on else own


def _tokens(usages: Iterable[Document]) -> list[int]:
    totals = dict.fromkeys(COUNTS, 0)
    for usage in usages:
        for theirs, ours in _THEIRS.items():
            totals[ours] += wire.first_count(usage.get(ours), usage.get(theirs)) or 0
    return list(totals.values())


def _has_room(
    now: Iterable[Document], before: Iterable[Document], spent: Iterable[Document]
) -> bool:
    earlier = _tokens(before)
    rows = zip(_tokens(now), earlier, _tokens(spent), strict=True)
    return any(earlier) and all(total >= old + new for total, old, new in rows)


def _less(now: Document, before: Document) -> dict[str, Any]:
    left = dict(now)
    for name in _FIGURES.intersection(now, before):
        if all(type(n) in (int, float) and 0 <= n < 1e12 for n in (now[name], before[name])):
            left[name] = max(now[name] - before[name], 0)
    return left
