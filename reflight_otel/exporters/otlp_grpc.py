"""One OTLP request over gRPC."""

from pathlib import Path
from typing import Any, Final
from urllib.parse import urlsplit

import grpc  # type: ignore[import-untyped]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from reflight_otel.exporters.export_settings import Target
from reflight_otel.exporters.send_errors import Refused, TooLarge, Unavailable

_EXPORT: Final = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_COMPRESSIONS: Final = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
_LATER: Final = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "ABORTED", "CANCELLED")


class GrpcTransport:
    """Holds no channel between requests: one that is open at a fork breaks in the child."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def send(self, request: ExportTraceServiceRequest) -> ExportTraceServiceResponse:
        target = self._target
        try:
            with self._channel() as channel:
                reply = channel.unary_unary(_EXPORT)(
                    request.SerializeToString(),
                    metadata=target.headers,
                    timeout=target.timeout_s,
                    compression=_COMPRESSIONS.get(target.compression),
                )
        except grpc.RpcError as error:
            code, details = error.code().name, error.details() or ""
            reason = f"gRPC said {code}: {details[:200]}"
            if code == "RESOURCE_EXHAUSTED" and "larger than" in details:
                raise TooLarge(reason) from None
            raise (Unavailable if code in _LATER else Refused)(reason) from None
        except OSError as error:
            raise Refused(f"cannot read {error.filename}: {error.strerror}") from None
        except ValueError:
            raise Refused("a header in OTEL_EXPORTER_OTLP_HEADERS is not valid") from None
        return ExportTraceServiceResponse.FromString(reply)

    def close(self) -> None:
        pass

    def _channel(self) -> Any:
        target, parts = self._target, urlsplit(self._target.url)
        if parts.scheme != "https":
            return grpc.insecure_channel(parts.netloc)
        files = (target.certificate, target.client_key, target.client_certificate)
        keys = (Path(file).read_bytes() if file else None for file in files)
        return grpc.secure_channel(parts.netloc, grpc.ssl_channel_credentials(*keys))
