"""A transport's error, fit to be stored: its message often quotes the URL, key and all."""

import re
from dataclasses import replace
from urllib.parse import SplitResult

from reflight_otel.capture.policy import Ended
from reflight_otel.instrument.http_rules import without_credentials
from reflight_otel.instrument.outcomes import ended_by

_USER = re.compile(rb"(?<=://)[^/@\s\"\\]+@")
_PARAMETER = re.compile(rb"(?<=[?&])([\w.-]+)=[^&\s\"'\\)]+")


def ended_without_credentials(error: BaseException) -> Ended:
    ended = ended_by(error)
    return replace(ended, error=_PARAMETER.sub(_masked, _USER.sub(b"", ended.error)))


def _masked(parameter: re.Match[bytes]) -> bytes:
    probe = f"{parameter[1].decode()}=x"
    stored = without_credentials(SplitResult("", "", "", probe, "")).query
    return parameter[0] if stored == probe else stored.encode()
