"""One OTLP request over HTTP."""

import encodings.idna  # noqa: F401  # Now, and not in the middle of a send, when a fork may come.
import gzip
import netrc  # noqa: F401
import zlib
from typing import Final

import requests
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from reflight_otel.exporters.export_settings import Target
from reflight_otel.exporters.send_errors import Refused, TooLarge, Unavailable

_PROTOBUF: Final = "application/x-protobuf"
_LATER: Final = (408, 429, 502, 503, 504)
_ADVICE: Final = {
    401: "; check OTEL_EXPORTER_OTLP_HEADERS",
    403: "; check OTEL_EXPORTER_OTLP_HEADERS",
    404: "; is that the backend's OTLP/HTTP address?",
    405: "; is that the backend's OTLP/HTTP address?",
}


class HttpTransport:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._session = requests.Session()
        if certificate := target.client_certificate:
            self._session.cert = (certificate, target.client_key or certificate)

    def send(self, request: ExportTraceServiceRequest) -> ExportTraceServiceResponse:
        reply = self._post(request.SerializeToString())
        status = reply.status_code
        if 200 <= status < 300:
            return _response_in(reply)
        reason = f"it answered HTTP {status}{_ADVICE.get(status, '')}"
        # The Collector answers an oversize body with a 400.
        if status == 413 or (status == 400 and b"too large" in reply.content.lower()):
            raise TooLarge(reason)
        if status in _LATER:
            wait = reply.headers.get("retry-after", "")
            raise Unavailable(reason, float(wait) if wait.isdecimal() else 0)
        raise Refused(reason)

    def close(self) -> None:
        self._session.close()

    def _post(self, body: bytes) -> requests.Response:
        target = self._target
        headers = {**dict(target.headers), "content-type": _PROTOBUF, "user-agent": "reflight-otel"}
        if target.compression in ("gzip", "deflate"):
            headers["content-encoding"] = target.compression
            body = gzip.compress(body, 6) if target.compression == "gzip" else zlib.compress(body)
        try:
            return self._session.post(
                target.url,
                data=body,
                headers=headers,
                timeout=target.timeout_s,
                verify=target.certificate or True,
                allow_redirects=False,  # One to a login page would pass for success.
            )
        except requests.exceptions.SSLError as error:
            raise Refused(f"TLS failed: {_innermost(error)}") from None
        except requests.Timeout:
            raise Unavailable(f"it did not answer within {target.timeout_s:g} s") from None
        except (requests.exceptions.InvalidHeader, UnicodeError):  # Its text would show the value.
            raise Refused("a header in OTEL_EXPORTER_OTLP_HEADERS is not valid") from None
        except requests.RequestException as error:
            raise Unavailable(_innermost(error)) from None
        except OSError as error:
            raise Refused(str(error)) from None


def _response_in(reply: requests.Response) -> ExportTraceServiceResponse:
    kind = reply.headers.get("content-type", "")
    if kind.startswith("text/html") and b"<html" in reply.content[:2000].lower():
        raise Refused(f"it answered with a web page{_ADVICE[404]}")
    try:
        return ExportTraceServiceResponse.FromString(reply.content if _PROTOBUF in kind else b"")
    except DecodeError:
        return ExportTraceServiceResponse()


def _innermost(error: BaseException) -> str:
    """The outer errors repeat the URL, which may hold a key."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    if type(error).__name__ == "BadStatusLine":
        return "it does not speak HTTP; for gRPC set OTEL_EXPORTER_OTLP_PROTOCOL=grpc"
    return getattr(error, "strerror", None) or type(error).__name__
