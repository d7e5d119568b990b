"""Real obstacles between a test and its store."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager

_SHELL = "import duckdb, sys; c = duckdb.connect(sys.argv[1]); print(flush=True); input()"


def shell_process(layout):
    command = [sys.executable, "-c", _SHELL, layout.database]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, **pipes)


@contextmanager
def sql_shell(layout):
    """Another process holds the database for writing, as DuckDB's shell does."""
    with shell_process(layout) as shell:
        assert shell.stdout.readline()
        yield


@contextmanager
def files_limited_to(size):
    """The kernel cuts a write short and then refuses more, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def bound_by_permissions(*command):
    """The command, without root's right to ignore file modes."""
    drop = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    return [*(drop if os.geteuid() == 0 else []), *command]
