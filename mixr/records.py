"""The tuning file is an SQLite database of the schedules that won, and of the trials behind them.

A kernel is known by a digest of its arithmetic, sizes and strides, so a winner serves every
program that has that kernel. Each trial is committed as it ends, which lets a search resume.
"""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mixr.support import files, forks
from mixr.support.errors import Error, note_once

FORMAT = 1
APPLICATION = int.from_bytes(b"mixr")
WAIT_SECONDS = 60
"""A process waits this long for another to finish its write."""

Rows = set[tuple[str, tuple[Any, ...]]]
"""Each row comes with the name of its table."""
Found = TypeVar("Found")

TABLES = (
    """CREATE TABLE winners (
        target TEXT, kernel TEXT, config TEXT NOT NULL, seconds REAL, untuned_seconds REAL,
        device TEXT, PRIMARY KEY (target, kernel))""",
    """CREATE TABLE trials (
        target TEXT, kernel TEXT, config TEXT, seconds REAL, fault TEXT,
        device TEXT, PRIMARY KEY (target, kernel, config))""",
)


@dataclass(frozen=True)
class Trial:
    """A trial has a candidate's time, or what went wrong with it."""

    config: str
    seconds: float | None = None
    fault: str | None = None


@dataclass(frozen=True)
class Winner:
    """A winner is the fastest schedule that a search found, with its time and the default's."""

    config: str
    seconds: float
    untuned_seconds: float


_named: ContextVar[str | None] = ContextVar("tuning file", default=None)


@contextmanager
def use_file(path: str | None) -> Iterator[None]:
    """Use this tuning file for a while, whatever the environment names."""
    token = _named.set(path)
    try:
        yield
    finally:
        _named.reset(token)


def default_path() -> Path | None:
    if (given := _named.get() or os.environ.get("MIXR_TUNING")) is not None:
        return Path(given) if given else None
    folder = files.cache_folder()
    return folder / "tuning.sqlite" if folder else None


def read_winning_configs(target: str) -> dict[str, str]:
    """Return the winning `perf_config` of each kernel that is tuned for a target, by its key."""
    return _read_if_usable(lambda records: records.configs(target)) or {}


def read_rows_to_share(target: str) -> Rows:
    return _read_if_usable(lambda records: records.rows(target)) or set()


def _read_if_usable(read: Callable[["Records"], Found]) -> Found | None:
    """A file that cannot be read costs only speed, so it gets a note and not an error."""
    if (path := default_path()) is None or not os.path.isfile(path):
        return None
    try:
        return read(Records(path))
    except Error as error:
        note_once(f"{path} is not used: {error.message}")
        return None


class Records:
    """This class reads and writes one tuning file, with a transaction for each call."""

    def __init__(self, path: Path):
        self.path = path

    def configs(self, target: str) -> dict[str, str]:
        query = "SELECT kernel, config FROM winners WHERE target = ? ORDER BY kernel"
        return {kernel: str(config) for kernel, config in self._read(query, target)}

    def winner(self, target: str, kernel: str) -> Winner | None:
        """Here and in `trials`, a row of the wrong types counts as absent, so a search replaces it."""
        query = (
            "SELECT config, seconds, untuned_seconds FROM winners WHERE target = ? AND kernel = ?"
        )
        query += " AND typeof(config) = 'text' AND typeof(seconds) = 'real'"
        query += " AND typeof(untuned_seconds) = 'real'"
        return next((Winner(*row) for row in self._read(query, target, kernel)), None)

    def trials(self, target: str, kernel: str, device: str) -> dict[str, Trial]:
        query = "SELECT config, seconds, fault FROM trials WHERE target = ? AND kernel = ? AND device = ?"
        query += " AND typeof(config) = 'text' AND typeof(seconds) IN ('real', 'null')"
        return {row[0]: Trial(*row) for row in self._read(query, target, kernel, device)}

    def add(self, target: str, kernel: str, device: str, found: Trial | Winner) -> None:
        table = "trials" if isinstance(found, Trial) else "winners"
        self.merge({(table, (target, kernel, *vars(found).values(), device))})

    def rows(self, target: str, every: bool = False) -> Rows:
        """Return what another machine needs: winners, and the trials of searches that have not ended."""
        unended = (
            "" if every else "AND kernel NOT IN (SELECT kernel FROM winners WHERE target = ?1)"
        )
        return {
            (table, row)
            for table, condition in (("winners", ""), ("trials", unended))
            for row in self._read(f"SELECT * FROM {table} WHERE target = ?1 {condition}", target)
        }

    def merge(self, rows: Rows) -> None:
        """Add all of the rows, or on an error none."""
        with self._write() as database:
            for table in "winners", "trials":
                own = (row for name, row in rows if name == table)
                database.executemany(
                    f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?, ?, ?, ?)", own
                )

    def forget(self, target: str, kernel: str) -> None:
        with self._write() as database:
            for table in "winners", "trials":
                query = f"DELETE FROM {table} WHERE target = ? AND kernel = ?"
                database.execute(query, (target, kernel))

    def create(self) -> None:
        """Create the file, unless it is there already."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"cannot write this file: {error.strerror}", str(self.path)) from None
        with self._write():
            pass

    def check(self) -> None:
        """Check every page, since damage to one would otherwise show only after a search."""
        if self._read("PRAGMA quick_check(1)") != [("ok",)]:
            raise Error("cannot use this as a tuning file: it is damaged", str(self.path))

    def _read(self, query: str, *values: str) -> list[Any]:
        # A child cannot use an SQLite that was forked with a connection open.
        with forks.fork_guard, self._transaction("DEFERRED") as database:
            return [] if self._is_blank(database) else database.execute(query, values).fetchall()

    @contextmanager
    def _write(self) -> Iterator[sqlite3.Connection]:
        with self._transaction("IMMEDIATE") as database:
            if self._is_blank(database):
                marks = f"PRAGMA application_id = {APPLICATION}", f"PRAGMA user_version = {FORMAT}"
                for statement in *TABLES, *marks:
                    database.execute(statement)
            yield database

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[sqlite3.Connection]:
        try:
            with closing(
                sqlite3.connect(self.path, WAIT_SECONDS, isolation_level=None)
            ) as database:
                database.execute(f"BEGIN {kind}")
                yield database
                database.execute("COMMIT")
        except sqlite3.Error as error:
            raise Error(f"cannot use this as a tuning file: {error}", str(self.path)) from None

    def _is_blank(self, database: sqlite3.Connection) -> bool:
        """Tell whether the database is blank. Raise an error if it is in no format that mixr reads."""
        queries = (
            "PRAGMA application_id",
            "PRAGMA user_version",
            "SELECT count(*) FROM sqlite_master",
        )
        application, version, tables = (database.execute(each).fetchone()[0] for each in queries)
        if tables and application != APPLICATION:
            raise Error("this database is not a tuning file", str(self.path))
        if version > FORMAT:
            message = f"it has format {version}, and this mixr reads up to {FORMAT}; upgrade mixr"
            raise Error(message, str(self.path))
        return not tables
