"""What was measured, in one SQLite file that any number of threads and processes may share."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import msgspec

from doccc.codegen.cache import Cache, digest
from doccc.errors import InputError
from doccc.ir.printer import IR_VERSION
from doccc.tuner.features import Features, features_of
from doccc.tuner.messages import Part, Record
from doccc.tuner.workload import Workload, workload_of

SCHEMA_VERSION = 1
HASH_VERSION = 1
"""Raise it when the canonical form or the features change. Stored regions are then hashed again."""

_APPLICATION = int.from_bytes(b"docc")
_WAITING_SECONDS = 60
_SCHEMA = (
    """CREATE TABLE regions (
        id INTEGER PRIMARY KEY, text TEXT NOT NULL UNIQUE, ir_version INTEGER NOT NULL,
        hash TEXT NOT NULL, features TEXT NOT NULL, hash_version INTEGER NOT NULL)""",
    "CREATE INDEX regions_by_hash ON regions (hash)",
    """CREATE TABLE measurements (
        region INTEGER NOT NULL REFERENCES regions, arch TEXT NOT NULL, device TEXT NOT NULL,
        sizes TEXT NOT NULL, baseline TEXT NOT NULL, schedule TEXT NOT NULL, ratio REAL, failure TEXT)""",
    "CREATE INDEX measurements_by_region ON measurements (region)",
    """CREATE TABLE results (
        region INTEGER NOT NULL REFERENCES regions, arch TEXT NOT NULL, device TEXT NOT NULL,
        sizes TEXT NOT NULL, schedule TEXT, gain REAL NOT NULL, standing INTEGER NOT NULL,
        UNIQUE (arch, device, region, sizes))""",
    # A race's columns hold the digest of its proxy benchmark, and its timed configurations.
    "CREATE TABLE races (rehearsal TEXT NOT NULL, entrants TEXT NOT NULL)",
    "CREATE INDEX races_by_rehearsal ON races (rehearsal)",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)


class StoreError(InputError):
    """The file is damaged, is not a tuning store, or cannot be written."""


@dataclass(frozen=True)
class TuningKey:
    """What one schedule is sought for: a region, at some of its sizes, on one chip."""

    workload: Workload
    sizes: Part
    arch: str
    device: str


@dataclass(frozen=True)
class Measurement:
    """`ratio` is the schedule's time over the baseline's. A schedule that failed has the cause instead."""

    baseline: Record
    schedule: Record
    ratio: float | None
    failure: str | None = None


@dataclass(frozen=True)
class TimedConfiguration:
    """A configuration as one race timed it.

    `changes` has the schedules that are not defaults, by the position of their task. `ratio` is the whole
    benchmark's time over the baseline's.
    """

    changes: dict[int, Record]
    ratio: float


class Standing(IntEnum):
    """A result replaces only one whose standing is no higher."""

    PROVISIONAL = 0  # the best so far, of a search that may yet be interrupted
    DECLINED = 1  # a search ended, and its winners did not make its model faster
    CONFIRMED = 2


@dataclass(frozen=True)
class Finding:
    """A key's best schedule and its gain; or no schedule, where that is the default."""

    key: TuningKey
    standing: Standing
    schedule: Record | None = None
    gain: float = 1


@dataclass(frozen=True)
class Best:
    hash: str
    text: str
    features: Features
    sizes: Part
    schedule: Record | None
    gain: float


class Store:
    """Each method is one transaction. The first that writes makes the file."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or Cache().folder / "tuning.sqlite"

    def prepare(self) -> None:
        """Makes sure that results can be written, before any time is spent on them."""
        with self._writing():
            pass

    def record(
        self,
        measurements: Iterable[tuple[TuningKey, Measurement]] = (),
        findings: Iterable[Finding] = (),
    ) -> None:
        with self._writing() as database:
            for key, each in measurements:
                row = (*_key_columns(database, key), _json(each.baseline), _json(each.schedule))
                database.execute(
                    "INSERT INTO measurements VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                    (*row, each.ratio, each.failure),
                )
            for found in findings:
                columns = _key_columns(database, found.key)
                schedule = found.schedule and _json(found.schedule)
                database.execute(
                    "DELETE FROM results "
                    "WHERE (region, arch, device, sizes) = (?, ?, ?, ?) AND standing <= ?",
                    (*columns, found.standing),
                )
                row = (*columns, schedule, found.gain, found.standing)
                database.execute("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def measurements(self, key: TuningKey) -> list[Measurement]:
        rows = self._rows(
            "SELECT baseline, schedule, ratio, failure FROM measurements JOIN regions ON region = id "
            "WHERE hash = ? AND arch = ? AND device = ? AND sizes = ? ORDER BY measurements.rowid",
            (key.workload.hash, key.arch, key.device, _json(key.sizes)),
        )
        with self._explained():
            return [Measurement(_record(base), _record(schedule), *rest) for base, schedule, *rest in rows]

    def record_race(self, benchmark_digest: str, timings: Sequence[TimedConfiguration]) -> None:
        with self._writing() as database:
            database.execute("INSERT INTO races VALUES (?, ?)", (benchmark_digest, _json(timings)))

    def races(self, benchmark_digest: str) -> list[list[TimedConfiguration]]:
        rows = self._rows(
            "SELECT entrants FROM races WHERE rehearsal = ? ORDER BY rowid", (benchmark_digest,)
        )
        with self._explained():
            return [msgspec.json.decode(timings, type=list[TimedConfiguration]) for (timings,) in rows]

    def results(self, arch: str, device: str) -> list[Best]:
        """Where two regions have come to share a hash, the later result counts."""
        rows = self._rows(
            "SELECT hash, text, features, sizes, schedule, gain FROM results JOIN regions ON region = id "
            "WHERE arch = ? AND device = ? AND hash_version = ? ORDER BY results.rowid",
            (arch, device, HASH_VERSION),
        )
        with self._explained():
            found = (
                Best(
                    hash,
                    text,
                    msgspec.json.decode(features, type=Features),
                    msgspec.json.decode(sizes, type=Part),
                    schedule and _record(schedule),
                    gain,
                )
                for hash, text, features, sizes, schedule, gain in rows
            )
            return list({(best.hash, best.sizes): best for best in found}.values())

    def devices(self, arch: str) -> list[str]:
        """Those that have results for the architecture, from the one with the latest."""
        query = "SELECT device FROM results WHERE arch = ? GROUP BY device ORDER BY max(rowid) DESC"
        return [device for (device,) in self._rows(query, (arch,))]

    def digest(self) -> str:
        """Changes whenever a build's answers might."""
        return digest(*map(repr, self._rows("SELECT * FROM results ORDER BY rowid", ())))

    def copy(self) -> bytes | None:
        """The whole store at one moment, as a file's contents."""
        if not self._exists():
            return None
        with self._opened() as database:
            return database.serialize() if self._has_tables(database) else None

    def _exists(self) -> bool:
        with self._explained():
            return self.path.exists()

    def _rows(self, query: str, values: tuple[object, ...]) -> list[Any]:
        if not self._exists():
            return []
        with self._opened() as database:
            if not self._has_tables(database):
                return []
            _hash_again(database)
            return database.execute(query, values).fetchall()

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._explained():
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._opened() as database, database:
            database.execute("BEGIN IMMEDIATE")
            for statement in () if self._has_tables(database) else _SCHEMA:
                database.execute(statement)
            yield database

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        with (
            self._explained(),
            closing(sqlite3.connect(self.path, _WAITING_SECONDS, isolation_level=None)) as database,
        ):
            yield database

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except (sqlite3.Error, OSError, msgspec.DecodeError, InputError) as error:
            raise StoreError(f"the tuning store {self.path} cannot be used: {error}") from error

    def _has_tables(self, database: sqlite3.Connection) -> bool:
        application, version, tables = database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != _APPLICATION:
            raise StoreError(f"{self.path} is a database, but not a tuning store")
        if version > SCHEMA_VERSION:
            raise StoreError(f"a later doccc wrote the tuning store {self.path}: upgrade doccc to use it")
        return bool(tables)


def _hash_again(database: sqlite3.Connection) -> None:
    """Keys the regions that another release stored as this one would. Their text stays as it is."""
    query = "SELECT id, text FROM regions WHERE hash_version != ? AND ir_version <= ?"
    for number, text in database.execute(query, (HASH_VERSION, IR_VERSION)).fetchall():
        workload = workload_of(text)
        database.execute(
            "UPDATE regions SET hash = ?, features = ?, hash_version = ? WHERE id = ?",
            (workload.hash, _json(features_of(workload)), HASH_VERSION, number),
        )


def _key_columns(database: sqlite3.Connection, key: TuningKey) -> tuple[object, ...]:
    """The columns that name a key. Its region is added if it is new."""
    workload = key.workload
    found = database.execute("SELECT id FROM regions WHERE text = ?", (workload.text,)).fetchone()
    if found is None:
        row = (workload.text, IR_VERSION, workload.hash, _json(features_of(workload)), HASH_VERSION)
        found = (database.execute("INSERT INTO regions VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid,)
    return (*found, key.arch, key.device, _json(key.sizes))


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _record(text: str) -> Record:
    return msgspec.json.decode(text, type=Record)
