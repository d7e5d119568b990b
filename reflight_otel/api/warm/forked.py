"""Turns a fork of the warm Python into the process that a fresh start would have been."""

import ctypes
import gc
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from reflight_otel.api import recorders
from reflight_otel.capture import usercode
from reflight_otel.instrument.patching import patch

_shared: dict[str, object] = {}


def become(
    streams: Sequence[int],
    *,
    folder: str,
    variables: Mapping[str, str | None],
    arguments: Sequence[str],
    in_place_of: int,
) -> None:
    """`arguments` take the place of as many at the end of the warm Python's command."""
    for target, stream in enumerate(streams):
        os.dup2(stream, target)
        os.close(stream)
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    for words in (sys.argv, sys.orig_argv):
        words[len(words) - in_place_of :] = arguments
    _move_to(folder)
    for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        sys.path_importer_cache.pop(os.path.abspath(entry), None)
    if numpy_random := sys.modules.get("numpy.random"):  # Python reseeds only its own.
        numpy_random.seed()
    _hide_the_freeze()
    _skip_certificates()


def _move_to(folder: str) -> None:
    os.chdir(folder)
    usercode._start = recorders._STARTED_IN = os.getcwd()
    usercode.short_path.cache_clear()
    if processes := sys.modules.get("multiprocessing.process"):
        vars(processes)["ORIGINAL_DIR"] = os.getcwd()


def _hide_the_freeze() -> None:
    """Tool discovery searches frozen modules the slow way, and these hold no tool."""
    count, freeze = gc.get_freeze_count, gc.freeze

    def freeze_for_the_program() -> None:
        gc.get_freeze_count, gc.freeze = count, freeze
        freeze()

    gc.get_freeze_count, gc.freeze = int, freeze_for_the_program


def _skip_certificates() -> None:
    """Each HTTP client parses a whole bundle of them, and a forked replay connects to nothing."""

    def load(wrapped: Any, _context: Any, args: Any, kwargs: Any) -> Any:
        given = next(iter(args), kwargs.get("cafile"))
        return None if given and os.path.isfile(given) else wrapped(*args, **kwargs)

    patch("ssl", "SSLContext.load_verify_locations", load, needed=False)
    patch("ssl", "SSLContext.set_default_verify_paths", lambda *_: None, needed=False)


def note_shared_modules() -> None:
    _shared.update(sys.modules)
    for name in ("__main__", "__mp_main__", "sys", "builtins"):
        _shared.pop(name, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_shared))


def spare_the_libraries() -> None:
    """Python takes apart the modules that it lists as it exits, which costs more than a replay.

    The program's own stay listed, so its files are closed and its finalisers run.
    """
    modules = sys.modules
    for name in _shared:
        modules.pop(name, None)
