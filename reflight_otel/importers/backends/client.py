"""Asks a backend's query API for JSON, and puts its failures into words."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Final

import httpx2

from reflight_otel.schemas import json_files
from reflight_otel.schemas.errors import ReflightError

_TIMEOUT: Final = httpx2.Timeout(120, connect=10)
_MOST_PAGES: Final = 100_000


class Client:
    def __init__(self, http: httpx2.Client, title: str) -> None:
        self._http = http
        base = http.base_url
        self.name = f"{title} at {base.scheme}://{base.netloc.decode()}{base.path.rstrip('/')}"

    def get(self, path: str, **query: str | int) -> Any:
        """None if the API says, in JSON, that there is no such thing."""
        try:
            with self._http.stream("GET", path, params=query) as reply:
                self._check(reply)
                body = self._read(reply)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            cause = str(error) or type(error).__name__
            raise ReflightError(f"cannot reach {self.name}: {cause}") from None
        try:
            answer = json.loads(body)
        except (ValueError, RecursionError):
            raise self.misunderstood() from None
        return None if reply.status_code == 404 else answer

    def pages(self, path: str, **query: str | int) -> Iterator[Any]:
        """The items of `data`, following `next_cursor`."""
        cursors: set[str] = set()
        while len(cursors) < _MOST_PAGES:
            if (page := self.get(path, **query)) is None:
                raise self.misunderstood()
            yield from page["data"]
            if not (cursor := page.get("next_cursor")):
                return
            if cursor in cursors:
                break
            cursors.add(cursor)
            query["cursor"] = cursor
        raise ReflightError(f"{self.name} gives pages without end")

    def misunderstood(self) -> ReflightError:
        return ReflightError(
            f"{self.name} does not answer as its query API would. "
            "Check --from, and that --url is the address of its web interface."
        )

    def _check(self, reply: httpx2.Response) -> None:
        answered = f"{self.name} answered HTTP {reply.status_code}"
        if reply.status_code in (401, 403):
            raise ReflightError(
                f"{answered}. Give credentials with --header 'Authorization: Bearer KEY'."
            )
        if reply.is_redirect:  # Following it could hand the credentials to another host.
            location = reply.headers.get("location", "").partition("?")[0]
            raise ReflightError(
                f"{answered}, pointing to {location}. Give the final address with --url; "
                "if that is a login page, give credentials with --header."
            )
        if reply.is_error and reply.status_code != 404:
            excerpt = next(reply.iter_bytes(), b"")[:200].decode(errors="replace")
            raise ReflightError(" ".join(f"{answered} {excerpt}".split()))

    def _read(self, reply: httpx2.Response) -> bytearray:
        body = bytearray()
        for piece in reply.iter_bytes():
            body += piece
            if len(body) > json_files.LARGEST_FILE:
                raise json_files.too_large(f"the answer of {self.name}")
        return body


@contextmanager
def connected(title: str, url: str, headers: Mapping[str, str]) -> Iterator[Client]:
    try:
        base = httpx2.URL(url if "://" in url else f"http://{url}")
        is_url = base.scheme in ("http", "https") and base.host and (base.port or 0) < 2**16
    except httpx2.InvalidURL:
        is_url = False
    if not is_url:
        raise ReflightError("--url takes an address such as http://localhost:6006")
    # The address that spans are sent to is the one that people have at hand.
    path = base.path.rstrip("/").removesuffix("/v1/traces")
    base = base.copy_with(path=path or "/", query=None, fragment=None)
    with httpx2.Client(base_url=base, headers=headers, timeout=_TIMEOUT) as http:
        yield Client(http, title)
