"""Starts the recorder in each Python process that `reflight` launches, before any of its code.

This folder is put first on PYTHONPATH. The file may run under any Python, with or without
reflight-otel, so it assumes little.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

# These run in an environment of their own, and then start the real program in another.
_ENVIRONMENT_RUNNERS = ("poetry", "pipenv", "pdm", "hatch", "conda", "tox", "nox", "pipx")


def _start() -> None:
    try:
        from reflight_otel.api.startup import start_process
    except Exception as error:
        _cannot_start(error)
    else:
        start_process()


def _cannot_start(error: Exception) -> None:
    runner = any(os.path.basename(word) in _ENVIRONMENT_RUNNERS for word in sys.argv[:1])
    if runner or "_REFLIGHT_MAIN" in os.environ:
        return
    replaying = "_REFLIGHT_REPLAY" in os.environ
    outcome = "it would run live, and was not started" if replaying else "it is not recorded"
    sys.stderr.write(
        f"reflight: {sys.executable} cannot import reflight_otel ({error}), so {outcome}. "
        "Install reflight-otel in the agent's environment.\n"
    )
    if replaying:
        os._exit(2)


def _run_the_file_that_this_one_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = PathFinder.find_spec("sitecustomize", sys.path)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
    _run_the_file_that_this_one_hides()
