"""The ways in which a backend does not take spans. Each message is a clause."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Loss:
    spans: int
    reason: str
    too_large: bool = False


class Refused(Exception):
    """Sending the same again would not help."""


class TooLarge(Refused):
    pass


class Unavailable(Refused):
    """Except later."""

    def __init__(self, reason: str, retry_after_s: float = 0) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s
