"""A user's folder, driven through the installed commands."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

BIN = Path(sys.executable).parent


class Project:
    def __init__(self, path):
        self.path = path
        self.store = path / ".reflight"

    def write(self, name, source):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(source).lstrip("\n"))
        return file

    def edit(self, name, old, new):
        file = self.path / name
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    def environment(self, env=None):
        """A variable given as None is removed."""
        path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        merged = {**os.environ, "PATH": path, "COLUMNS": "160", **(env or {})}
        return {name: value for name, value in merged.items() if value is not None}

    def run(self, *command, env=None, status=0, input="", timeout=180):
        """Run a command here and check its exit status, unless `status` is None."""
        done = subprocess.run(
            [str(word) for word in command],
            cwd=self.path,
            env=self.environment(env),
            input=input,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
        assert status in (None, done.returncode), f"{done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def start(self, *command, env=None, **options):
        return subprocess.Popen(
            command, cwd=self.path, env=self.environment(env), text=True, **options
        )

    def reflight(self, *arguments, **options):
        return self.run("reflight", *arguments, **options)

    def record(self, *flags, script="agent.py", **options):
        return self.reflight("record", *flags, "--", "python", script, **options)

    def instrument(self, script="agent.py", **options):
        return self.run("opentelemetry-instrument", "python", script, **options)

    def replay(self, *flags, run="last", **options):
        return self.reflight("replay", run, *flags, **options)

    def sql(self, query):
        """Rows as dicts, read in this process to spare a launch."""
        from reflight_otel import open_store

        return open_store(self.store).sql(query)

    def json(self, *arguments, **options):
        return json.loads(self.reflight(*arguments, "--json", **options).stdout)
