"""A run as a file of record lines, one for each span, to commit beside a test."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from reflight_otel.exporters.chunks import ChunkTable
from reflight_otel.exporters.line_reader import assemble, load, parse_line
from reflight_otel.exporters.lines import encode_line, repeating_request
from reflight_otel.schemas import attributes as attr
from reflight_otel.schemas.errors import FormatError, ReflightError
from reflight_otel.schemas.payload import Payload
from reflight_otel.schemas.span import Recording, Span
from reflight_otel.schemas.text_files import decode_text


def recording_lines(recording: Recording) -> Iterator[bytes]:
    """The root, the parts, then the calls by step. The same run always gives the same bytes."""
    table = ChunkTable()
    others = sorted(
        (span for span in recording.spans if not span.is_call),
        key=lambda span: (span is not recording.root, span.start_ns, span.span_id),
    )
    for span in (*others, *recording.calls):
        request = repeating_request(span)
        # Cut afresh, so that the file does not depend on how the request came to be in pieces.
        chunked = table.add(Payload.of(request.data)) if request else None
        yield encode_line(replace(span, attributes=dict(sorted(span.attributes.items()))), chunked)


def write_recording(recording: Recording, path: Path) -> None:
    """Replaces the file only once the new one is whole."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.writelines(recording_lines(recording))
        partial.replace(path)
    except OSError as error:
        raise ReflightError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def read_recording(path: Path) -> Recording:
    spans = read_spans(path)
    run_ids = list(dict.fromkeys(span.run_id for span in spans if span.run_id is not None))
    if len(run_ids) != 1:
        raise FormatError(f"{path} holds {len(run_ids) or 'no'} runs; a recording holds one")
    return Recording(run_ids[0], spans)


def read_spans(path: Path) -> tuple[Span, ...]:
    """The spans of any file of record lines. A span's end takes the place of its start."""
    tables: dict[tuple[str | None, str], dict[int, bytes]] = defaultdict(dict)
    spans: dict[tuple[str, str], Span] = {}
    for number, text in enumerate(_read_text(path).split("\n"), 1):
        if not (text := text.removeprefix("\ufeff").strip()):
            continue
        try:
            span, request = parse_line(load(text))
            if request:
                table = tables[span.run_id, request.table]
                table.update((chunk_id, chunk.encode()) for chunk_id, chunk in request.chunks)
                payloads = {attr.REQUEST: assemble(request.ranges, table), **span.payloads}
                span = replace(span, payloads=payloads)
        except FormatError as error:
            raise FormatError(f"cannot read {path}, line {number}: {error}") from None
        earlier = spans.get((span.trace_id, span.span_id))
        if earlier is None or earlier.end_ns is None:
            spans[span.trace_id, span.span_id] = span
    return tuple(spans.values())


def _read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from error
    except ReflightError as error:
        raise FormatError(str(error)) from None
