"""Assertions on the world: they read the workspace, never the transcript."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from reflight_otel.harness.assertions.custom import compare_rows
from reflight_otel.harness.assertions.outcome import contains
from reflight_otel.harness.assertions.subject import CannotTell, Miss, Subject
from reflight_otel.harness.world import World


def _world(subject: Subject) -> World:
    if subject.world is None:
        raise CannotTell("it is about the workspace, which a stored run does not keep")
    return subject.world


def file_exists(subject: Subject, path: str) -> Miss | None:
    return Miss(f"there is no file {path}") if _world(subject).read(path) is None else None


def file_contains(subject: Subject, path: str, value: str) -> Miss | None:
    if (data := _world(subject).read(path)) is None:
        return Miss(f"there is no file {path}")
    return contains(path, data.decode(errors="replace"), value)


def command_succeeds(subject: Subject, command: str) -> Miss | None:
    completed = _world(subject).run(command)
    return None if completed.status == 0 else Miss(f"`{command}` {completed}")


def sqlite_query(subject: Subject, path: str, query: str, equals: Any) -> Miss | None:
    """On a copy, with its logs, so that a query changes nothing and the workspace may be remote."""
    world = _world(subject)
    with tempfile.TemporaryDirectory(prefix="reflight-") as folder:
        for suffix in ("", "-wal", "-journal"):
            if (data := world.read(path + suffix)) is not None:
                Path(folder, f"copy{suffix}").write_bytes(data)
            elif not suffix:
                return Miss(f"there is no database {path}")
        try:
            with closing(sqlite3.connect(Path(folder, "copy"))) as connection:
                connection.execute("PRAGMA query_only = ON")
                cursor = connection.execute(query)
                columns = [column[0] for column in cursor.description or ()]
                return compare_rows(columns, cursor.fetchall(), equals)
        except sqlite3.Error as error:
            return Miss(f"the query failed on {path}: {error}")
