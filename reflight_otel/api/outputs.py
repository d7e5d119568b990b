"""How a replay's stdout compares with the recorded one."""

from contextlib import suppress
from typing import NamedTuple

from reflight_otel.capture.settings import Settings
from reflight_otel.replay.replayer import redactor_for
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.difference import ABSENT, Difference
from reflight_otel.schemas.errors import ReplayRefused
from reflight_otel.schemas.span import Recording


class Outputs(NamedTuple):
    recorded: bytes
    replayed: bytes
    """Masked, as the recorded one was."""

    def change(self) -> Difference:
        """A new line if there is one, since lines go missing whenever a served tool had printed."""
        before, now = (data.decode(errors="replace") for data in self)
        old, new = (dict.fromkeys(text.splitlines()) for text in (before, now))
        gone = [line for line in old if line not in new]
        if added := [line for line in new if line not in old]:
            return Difference("", next(iter(gone[-len(added) :]), ABSENT), added[0])
        return Difference("", gone[0], ABSENT) if gone else Difference("", before, now)


def outputs_of(recording: Recording, stdout: bytes, settings: Settings) -> Outputs | None:
    """None if the recording has no stdout."""
    root = recording.root
    if root is None or attr.sha256_of(attr.STDOUT) not in root.attributes:
        return None
    with suppress(ReplayRefused):
        stdout = redactor_for(recording, settings.redact).payload(attr.STDOUT, stdout).data
    return Outputs(root.data(attr.STDOUT), stdout)


def has_answer(recording: Recording) -> bool:
    """Whether it holds what the program itself said. The model's last text need not be that."""
    held = recording.root.attributes if recording.root else {}
    return any(attr.sha256_of(name) in held for name in (attr.STDOUT, attr.FINAL_TEXT))
