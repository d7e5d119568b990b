"""The settings that a run was recorded with, as keys of a case."""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Final

from reflight_otel.api.moves import into
from reflight_otel.capture.limits import Governor
from reflight_otel.capture.settings import Settings
from reflight_otel.providers import wire
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.span import Recording

_KEYS: Final = ("tools", "http", "volatile")


def carried_settings(
    recording: Recording, project: Path, given: Mapping[str, Any]
) -> dict[str, Any]:
    """With the `given` keys. A replay finds these in the recording, but a live run has only the
    case, and would otherwise miss its tools and run without its caps.
    """
    recorded = wire.mapping(recording.root and recording.root.json(attr.RUN_SETTINGS, {}))
    settings, limits = Settings().adopt(recorded), wire.mapping(recorded.get("governor"))
    keys = dict(given)
    for name in _KEYS:
        own = (item.replace(f"{project}{os.sep}", "") for item in getattr(settings, name))
        keys[name] = tuple(dict.fromkeys((*own, *(given.get(name) or ()))))
    known = (limit.name for limit in fields(Governor))
    caps: dict[str, Any] = {n: limits[n] for n in known if isinstance(limits.get(n), int | float)}
    rest = replace(settings, tools=(), http=(), volatile=(), governor=Governor(**caps))
    return keys | {"env": {**rest.to_environment(), **_own_path(project), **given.get("env", {})}}


def _own_path(project: Path) -> dict[str, str]:
    """The project's folders on this shell's Python path, such as `src`, which CI's may lack."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders = (Path(into(os.path.abspath(entry), project)) for entry in entries if entry)
    inside = (f for f in folders if f.is_relative_to(project) and "site-packages" not in f.parts)
    path = os.pathsep.join(str("{project}" / folder.relative_to(project)) for folder in inside)
    return {"PYTHONPATH": path} if path else {}
