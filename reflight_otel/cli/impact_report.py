"""What `impact` prints."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from reflight_otel.cli import render
from reflight_otel.cli.render import count_of, one_line
from reflight_otel.harness.impact import Group, Impact
from reflight_otel.harness.impact_live import Trial
from reflight_otel.schemas.difference import Difference

_IDS_SHOWN = 4
_REMARKS_SHOWN = 10


def as_document(impact: Impact, trials: Mapping[str, Trial]) -> dict[str, Any]:
    return {
        "runs": _total(impact),
        "matched": impact.matched,
        "matched_in_part": impact.matched_in_part,
        "diverged": [
            {
                "cause": group.cause,
                "run_ids": group.run_ids,
                "example": {
                    name: getattr(group.example, name)
                    for name in ("run_id", "step", "site", "field", "excerpt")
                },
                "live": _trials_of(group, trials),
            }
            for group in impact.diverged
        ],
        "not_replayed": [{"reason": g.cause, "run_ids": g.run_ids} for g in impact.not_replayed],
        "not_reached": impact.not_reached,
        "remarks": [{"text": text, "runs": runs} for text, runs in impact.remarks.items()],
    }


def print_impact(impact: Impact, trials: Mapping[str, Trial]) -> None:
    for group in impact.diverged:
        _heading(f"{group.cause}: {count_of(len(group.run_ids), 'run')}", "red")
        lines = [group.example.excerpt, _runs(group), *_live(_trials_of(group, trials))]
        render.echo("\n".join(f"  {one_line(line)}" for line in lines if line) + "\n")
    for group in impact.not_replayed:
        _heading(f"not replayed: {count_of(len(group.run_ids), 'run')}", "yellow")
        render.echo(f"  {one_line(group.cause)}\n  {one_line(_runs(group))}\n")
    for text, runs in Counter(impact.remarks).most_common(_REMARKS_SHOWN):
        render.hint(one_line(f"In {count_of(runs, 'run')} that matched, {text}."))
    counts = {
        "matched": len(impact.matched),
        "diverged": _size(impact.diverged),
        "matched as far as their incomplete recordings go": len(impact.matched_in_part),
        "could not be replayed": _size(impact.not_replayed),
        "not reached before the interruption": len(impact.not_reached),
    }
    said = (f"{n:,} {what}" for what, n in counts.items() if n or what in ("matched", "diverged"))
    render.echo(f"{count_of(_total(impact), 'run')}: {', '.join(said)}.")
    if fork := next((trial for trial in trials.values() if trial.fork_id), None):
        render.suggest(("diff", fork.run_id[:8], str(fork.fork_id)[:8]))
    elif impact.diverged:
        example = impact.diverged[0].example
        render.suggest(("show", example.run_id[:8]))


def _heading(text: str, colour: str) -> None:
    render.echo(render.styled(one_line(text), colour))


def _size(groups: Sequence[Group]) -> int:
    return sum(len(group.run_ids) for group in groups)


def _total(impact: Impact) -> int:
    others = (*impact.matched, *impact.matched_in_part, *impact.not_reached)
    return len(others) + _size(impact.diverged) + _size(impact.not_replayed)


def _runs(group: Group) -> str:
    ids, step = [run_id[:8] for run_id in group.run_ids[:_IDS_SHOWN]], group.example.step
    ids[0] += "" if step is None else f" (step {step})"
    more = len(group.run_ids) - len(ids)
    return ", ".join(ids) + (f" and {more:,} more" if more else "")


def _trials_of(group: Group, trials: Mapping[str, Trial]) -> list[Trial]:
    return [trials[run_id] for run_id in group.run_ids if run_id in trials]


def _live(trials: Sequence[Trial]) -> Iterator[str]:
    pairs = [(t.before, t.after) for t in trials if t.before and t.after]
    if pairs:
        verdicts = Counter(f"{before.verdict} → {after.verdict}" for before, after in pairs)
        changed = sum(after.final_text not in (None, before.final_text) for before, after in pairs)
        costs = [after.cost_usd for _, after in pairs]
        spent = None if None in costs else sum(filter(None, costs))
        yield (
            f"live, {count_of(len(pairs), 'fork')}: "
            + ", ".join(f"{count} {change}" for change, count in verdicts.most_common())
            + f"; {changed} with another answer; cost {render.dollars(spent)}"
        )
    for trial in trials:
        yield f"{trial.run_id[:8]} → {(trial.fork_id or 'no fork')[:8]}: {_change(trial)}"


def _change(trial: Trial) -> str:
    before, after = trial.before, trial.after
    if not (before and after):
        return trial.problem or ""
    said = [f"+{label}" for label in after.labels if label not in before.labels]
    said += [f"-{label}" for label in before.labels if label not in after.labels]
    if after.error and after.error != before.error:
        said.append(after.error)
    elif before.final_text != after.final_text:
        said.append(str(Difference("", before.final_text, after.final_text)))
    return " ".join(said) or "the same outcome"
