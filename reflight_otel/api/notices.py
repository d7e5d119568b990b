"""One-line notices from the store, which must never be the thing that fails."""

import sys
from contextlib import suppress

from reflight_otel.schemas.terminal import printable


def notify(message: str) -> None:
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"reflight: {printable(message)}\n")
        sys.stderr.flush()
