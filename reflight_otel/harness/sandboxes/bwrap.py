"""Bubblewrap: this machine's files, read-only, and processes of the attempt's own."""

import os
import shutil
import subprocess

from reflight_otel.harness.sandboxes.base import SandboxError, SandboxOptions
from reflight_otel.harness.sandboxes.local import LocalSandbox


class BwrapSandbox(LocalSandbox):
    confines = True

    @classmethod
    def check(cls, options: SandboxOptions) -> None:
        if not shutil.which("bwrap"):
            raise SandboxError(
                "--sandbox bwrap needs bubblewrap, which runs on Linux: apt install bubblewrap"
            )
        tried = subprocess.run([*_confined(options), "--", "true"], capture_output=True)
        if tried.returncode:
            raise SandboxError(
                f"bubblewrap cannot start here: {tried.stderr.decode(errors='replace').strip()}. "
                "It needs user namespaces, which containers and AppArmor often forbid."
            )

    def wrapper(self) -> list[str]:
        # The recorder needs a temporary folder, and Claude Code one for its state.
        for variable, name in (("TMPDIR", "tmp"), ("CLAUDE_CONFIG_DIR", "claude")):
            self.environment[variable] = os.path.join(self.scratch, name)
            os.mkdir(self.environment[variable])
        writable = [
            word for path in (self.workspace, self.scratch) for word in ("--bind", path, path)
        ]
        return [*_confined(self.options), *writable, "--chdir", self.workspace, "--"]


def _confined(options: SandboxOptions) -> list[str]:
    return [
        *("bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"),
        *("--unshare-all", *["--share-net"] * options.network),
        # Started by root, it would keep the right to mount everything writable again.
        *("--cap-drop", "ALL"),
        *("--die-with-parent", "--new-session"),
    ]
