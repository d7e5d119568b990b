"""The CPU that recording and replay cost an agent, beside other recorders."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.conversation import TOOLS
from benchmarks.figures import children_cpu, reflight, table

OURS = "reflight-otel"
_PEERS = [tool for tool in TOOLS if tool not in ("bare", "floor", OURS)]


def _converse(
    python: str, tool: str, mode: str, folder: Path, turns: int = 200, **env: str
) -> dict[str, float]:
    folder.mkdir(exist_ok=True)
    command = [python, "-m", "benchmarks.conversation", tool, mode, str(folder), str(turns)]
    output = subprocess.check_output(command, env={**os.environ, **env})
    figures: dict[str, float] = json.loads(output.splitlines()[-1])
    return figures


def _export(folder: Path) -> int:
    reflight("export", "last", "--dir", str(folder), "-o", str(folder / "run.reflight.jsonl"))
    return (folder / "run.reflight.jsonl").stat().st_size


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _our_round(folder: Path, url: str) -> dict[str, float]:
    python = sys.executable
    found = {
        "bare": _converse(python, "bare", "record", folder)["cpu"],
        "record": _converse(python, OURS, "record", folder)["cpu"],
    }
    before = children_cpu()
    subprocess.run([python, "-m", "reflight_otel.api.fold_child", folder], check=True)
    found["fold"], found["store"] = children_cpu() - before, _size(folder)
    found["file"] = _export(folder)
    found["replay"] = _converse(python, OURS, "replay", folder)["cpu"]
    found["floor"] = _converse(python, "floor", "record", folder)["cpu"]
    exported = _converse(
        python,
        OURS,
        "record",
        folder,
        OTEL_EXPORTER_OTLP_ENDPOINT=url,
        OTEL_EXPORTER_OTLP_PROTOCOL="http/protobuf",
    )
    return {**found, "otlp": exported["cpu"]}


def _peer_round(python: str, scratch: Path) -> dict[str, float]:
    found = {"peers bare": _converse(python, "bare", "record", scratch)["cpu"]}
    for position, tool in enumerate(_PEERS):
        folder = scratch / str(position)
        found[f"{tool} record"] = _converse(python, tool, "record", folder)["cpu"]
        found[f"{tool} size"] = _size(folder)
        found[f"{tool} replay"] = _converse(python, tool, "replay", folder)["cpu"]
    return found


def overhead(url: str, peers: str | None, rounds: int) -> None:
    """Rounds are interleaved, so that a slow spell of the machine falls on every recorder."""
    samples: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as scratch:
            found = _our_round(Path(scratch, "ours"), url)
            found |= _peer_round(peers, Path(scratch)) if peers else {}
        for name, value in found.items():
            samples[name].append(value)
    m = {name: median(values) for name, values in samples.items()}

    def times(name: str, bare: str = "bare") -> str:
        return f"{m[name] / m[bare]:.2f}×"

    rows = [[OURS, times("record"), times("replay"), f"{m['file'] / 1e6:.2f} MB"]]
    for tool in _PEERS if peers else ():
        costs = (times(f"{tool} {mode}", "peers bare") for mode in ("record", "replay"))
        rows.append([tool, *costs, f"{m[f'{tool} size'] / 1e6:.1f} MB"])
    table(["200 turns", "Record", "Replay", "On disk"], rows)
    table(
        ["Beside that", "Figure"],
        [
            [
                "The bare SDK",
                f"{m['bare']:.2f} s ({min(samples['bare']):.2f}–{max(samples['bare']):.2f})",
            ],
            ["The floor: the SDK on an in-memory transport", times("floor")],
            ["Recording with OTLP export on", times("otlp")],
            ["The fold, in its own process", f"{m['fold']:.2f} s"],
            ["The store", f"{m['store'] / 1e6:.2f} MB"],
        ],
    )


def growth(turns: tuple[int, ...]) -> None:
    """Through plain httpx2, since the SDK itself takes minutes over 2,000 turns."""
    rows = []
    for count in turns:
        folder = Path(tempfile.mkdtemp())
        bare, ours = (
            _converse(sys.executable, tool, "record", folder, count, WITHOUT_SDK="1")["kb"]
            for tool in ("bare", OURS)
        )
        rows.append(
            [f"{count:,}", f"{_export(folder) / 1e6:.2f} MB", f"{(ours - bare) / 1024:.0f} MB"]
        )
        shutil.rmtree(folder)
    table(["Turns", "Recording file", "Peak memory beyond the bare client's"], rows)
