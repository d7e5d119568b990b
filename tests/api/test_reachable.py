import shlex

import pytest

from reflight_otel import ReflightError
from reflight_otel.api.programs import Program
from reflight_otel.api.reachable import check_reachable


@pytest.mark.parametrize(
    "line",
    [
        "timeout 50 env PYTHONPATH=src python agent.py",
        "nohup sh -c 'PYTHONPATH=src python agent.py'",
        "bash -c 'unset PYTHONPATH; PYTHONPATH=src:$PYTHONPATH python agent.py'",
        "env PYTHONPATH=src/python python agent.py",
        "env -u PYTHONPATH python agent.py",
        "env --unset=PYTHONPATH python agent.py",
    ],
)
def test_a_command_that_drops_the_hook_is_refused(line):
    with pytest.raises(ReflightError, match="the command replaces PYTHONPATH"):
        check_reachable(Program(shlex.split(line)))


@pytest.mark.parametrize("line", ["./go", "sh go", "timeout 5 bash -e ./go"])
def test_so_is_a_shell_script_that_does(line, tmp_path):
    (tmp_path / "go").write_text("#!/usr/bin/env bash\nexport PYTHONPATH=src\npython agent.py\n")
    with pytest.raises(ReflightError, match="go replaces PYTHONPATH"):
        check_reachable(Program(shlex.split(line), str(tmp_path)))


@pytest.mark.parametrize(
    "text",
    [
        '#!/bin/sh\nexport PYTHONPATH="$(dirname "$0"):${PYTHONPATH}"',
        "#!/bin/sh\n# Not PYTHONPATH=src\npython agent.py  # nor PYTHONPATH=lib",
        "#!/bin/sh\nPYTHONPATH=src opentelemetry-instrument python agent.py",
        "#!/usr/bin/env python\nprint('Try PYTHONPATH=src')",
    ],
)
def test_other_scripts_and_a_programs_own_arguments_pass(text, tmp_path):
    (tmp_path / "go").write_text(text)
    (tmp_path / "broken.sh").write_text("#!/bin/sh\nPYTHONPATH=src python x.py")
    for line in ("./go", "python agent.py broken.sh", "python agent.py sh 'fix PYTHONPATH=src'"):
        assert check_reachable(Program(shlex.split(line), str(tmp_path))) is None
