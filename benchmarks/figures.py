"""What the benchmarks share."""

import resource
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import quantiles

BIN = Path(sys.executable).parent


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def spread(samples: Sequence[float], unit: str) -> str:
    """The median, and the quartiles if there is more than one sample."""
    if len(samples) == 1:
        return f"{samples[0]:.2f}{unit}"
    low, middle, high = quantiles(samples, method="inclusive")
    return f"{middle:.2f}{unit} ({low:.2f}–{high:.2f})"


def reflight(*arguments: str) -> None:
    subprocess.run([BIN / "reflight", *arguments], check=True, capture_output=True)


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
