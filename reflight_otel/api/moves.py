"""Follows a project that was moved or copied together with its store."""

import os
import re
from pathlib import Path

from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.layout import Layout
from reflight_otel.schemas.span import Span


def moved(word: str, old: Path, new: Path) -> str:
    """A path, or a flag with one, as it reads once the folder `old` is at `new`."""
    return re.sub(rf"(^|=){re.escape(str(old))}(?=/|$)", lambda found: found[1] + str(new), word)


def followed(word: str, root: Span, store: Layout | None) -> str:
    """Otherwise a replay in a copy would judge the original's code."""
    old, new = root.text(attr.RUN_PROJECT), store.project if store else None
    if not (old and new and os.path.exists(os.curdir) and Path.cwd().is_relative_to(new)):
        return word
    there = moved(word, Path(old), new)
    # A copy often leaves the virtual environment behind.
    stayed = os.path.basename(os.path.dirname(word)) == "bin" and not os.path.exists(there)
    return word if stayed else there
