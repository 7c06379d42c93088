"""The finished cells of a sweep, kept in SQLite so that being killed in mid-write loses none."""

import json
import os
import reprlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from meanfield.checks import Floats
from meanfield.errors import InputError

FORMAT_VERSION = 1

_APPLICATION_ID = int.from_bytes(b"mnfd")
_LOCK_SECONDS = 120  # the processes of one sweep may share the file


class Checkpoint:
    """Without a connection it keeps nothing."""

    def __init__(self, connection: sqlite3.Connection | None) -> None:
        self._connection = connection
        rows = connection.execute("SELECT number FROM cells") if connection else []
        self.finished = frozenset(number for (number,) in rows)

    def load(self, number: int) -> Floats:
        assert self._connection is not None
        (blob,) = self._connection.execute("SELECT data FROM cells WHERE number = ?", [number]).fetchone()
        return np.frombuffer(blob, "<f8")

    def store(self, number: int, data: Floats) -> None:
        if self._connection:
            blob = data.astype("<f8").tobytes()
            self._connection.execute("INSERT OR IGNORE INTO cells VALUES (?, ?)", [number, blob])


@contextmanager
def open_checkpoint(path: Any, settings: dict[str, Any]) -> Iterator[Checkpoint]:
    """Start a checkpoint, or continue one that has these same settings."""
    if path is None:
        yield Checkpoint(None)
        return
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"checkpoint must be a file's path; got {reprlib.repr(path)}.")
    file = Path(path).expanduser().absolute()
    try:
        with closing(sqlite3.connect(file, timeout=_LOCK_SECONDS, isolation_level=None)) as connection:
            _claim(connection, str(path), settings)
            yield Checkpoint(connection)
    except sqlite3.Error as error:
        raise InputError(f"Cannot use the checkpoint {str(path)!r}: {error}. Name another file.") from None


def _claim(connection: sqlite3.Connection, name: str, settings: dict[str, Any]) -> None:
    def ask(query: str) -> Any:
        return connection.execute(query).fetchone()[0]

    # SQLite would take a file of one byte for an empty database.
    is_stray = os.path.getsize(connection.execute("PRAGMA database_list").fetchone()[2]) == 1
    connection.execute("BEGIN IMMEDIATE")
    if not is_stray and ask("PRAGMA application_id") == ask("SELECT count(*) FROM sqlite_master") == 0:
        connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        connection.execute("CREATE TABLE sweep (format_version INTEGER, settings TEXT)")
        connection.execute("CREATE TABLE cells (number INTEGER PRIMARY KEY, data BLOB)")
        connection.execute("INSERT INTO sweep VALUES (?, ?)", [FORMAT_VERSION, json.dumps(settings)])
    if ask("PRAGMA application_id") != _APPLICATION_ID:
        raise InputError(f"The checkpoint {name!r} was not written by meanfield. Name another file.")
    if ask("SELECT format_version FROM sweep") > FORMAT_VERSION:
        raise InputError(f"The checkpoint {name!r} comes from a later release. Upgrade meanfield.")
    stored = json.loads(ask("SELECT settings FROM sweep"))
    if changed := next((key for key in settings if stored[key] != settings[key]), None):
        raise InputError(
            f"The checkpoint {name!r} belongs to a sweep with other settings: its {changed} is "
            f"{reprlib.repr(stored[changed])}, not {reprlib.repr(settings[changed])}. "
            "Repeat its settings to resume it, or name another file."
        )
    connection.execute("COMMIT")
