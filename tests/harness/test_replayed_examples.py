"""Runs the commands in the READMEs of the examples that promote a run."""

import re
import shutil

import pytest

from tests.support.project import Project
from tests.support.shared import ROOT


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("promote_fix_pass", ["loop: refund", "replay diverged", "3 of 3 live runs", "1 passed"]),
        ("wrong_day", ["wrong_slot: 2 runs", "wrong_slot: book_meeting was called with {date"]),
    ],
)
def test_the_readme_does_what_it_says(tmp_path, name, said):
    shutil.copy(ROOT / "examples" / "scripted.py", tmp_path)
    folder = shutil.copytree(ROOT / "examples" / name, tmp_path / name)
    blocks = re.findall(r"```sh\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    output = "".join(
        Project(folder).run("sh", "-c", line, status=int("# fails" in line)).stdout
        for line in "".join(blocks).splitlines()
    )
    assert [words for words in said if words not in output] == []
