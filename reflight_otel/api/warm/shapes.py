"""Which launches can be forked from the same Python."""

import os
import re
import shutil
from dataclasses import dataclass

from reflight_otel.api.child import Launch
from reflight_otel.api.programs import CPYTHON

HASH_SEED = "PYTHONHASHSEED"
_FLAG = re.compile(r"-[bBOPqsu]+|-[WX].+")
_AGENT_RUNNER = "reflight_otel.api.call_agent"
# The interpreter and C libraries read these, where no watch on `os.environ` sees it.
_READ_NATIVELY = re.compile(
    r"(PYTHON|LD_|DYLD_|LC_|MALLOC_|OMP_|MKL_|OPENBLAS_|OPENSSL_|GRPC_|CUDA_|RUST_).*"
    r"|LANG|TZ|HOME|PATH|VIRTUAL_ENV|REFLIGHT_PACKAGES"
)


@dataclass(frozen=True, slots=True)
class Shape:
    """All that Python has settled by the time it runs its start-up hook."""

    head: tuple[str, ...]
    """The command, without the program's own arguments."""
    folder: str | None
    """The working folder, if a relative path was resolved against it."""
    variables: frozenset[tuple[str, str]]
    packages: tuple[str, ...]
    """Installed, but the user's own."""


def shape_of(launch: Launch, packages: tuple[str, ...]) -> Shape | None:
    """None for anything but `python script` and `python -m module`."""
    words = list(launch.command)
    if not CPYTHON.fullmatch(os.path.basename(words[0])):
        return None
    at = 1
    while at < len(words) and (_FLAG.fullmatch(words[at]) or words[at] in ("-W", "-X")):
        at += 2 if words[at] in ("-W", "-X") else 1
    paths = [*launch.environment.get("PYTHONPATH", "").split(os.pathsep)]
    if words[at : at + 1] == ["-m"]:
        at += 2 if words[at + 1 : at + 2] == [_AGENT_RUNNER] else 1
    else:
        paths += words[at : at + 1]
    if at >= len(words) or words[at].startswith("-"):
        return None
    found = shutil.which(words[0], path=launch.environment.get("PATH"))
    paths.append(found or words[0])
    variables = launch.environment.items()
    return Shape(
        tuple(words[: at + 1]),
        None if all(map(os.path.isabs, paths)) else launch.folder,
        frozenset(v for v in variables if _READ_NATIVELY.fullmatch(v[0]) and v[0] != HASH_SEED),
        packages,
    )


def names_beside(shape: Shape, launch: Launch) -> set[str]:
    """The names in the folder that Python puts first on its path. They hide libraries."""
    script = os.path.realpath(os.path.join(launch.folder, shape.head[-1]))
    folder = script if os.path.isdir(script) else os.path.dirname(script)
    folder = launch.folder if "-m" in shape.head else folder
    try:
        with os.scandir(folder) as entries:
            return {
                entry.name.partition(".")[0]
                for entry in entries
                if entry.name.endswith(".py") or os.path.exists(f"{entry.path}/__init__.py")
            }
    except OSError:
        return set()
