"""Third-party sample data, which lives beside the checkout and is not part of it."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT.parent / "shared" / "data"


def shared_data(name):
    if not (DATA / name).exists():
        pytest.skip(f"needs the sample data in ../shared/data/{name}")
    return DATA / name
