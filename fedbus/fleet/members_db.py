"""A fleet's members and their certificates, in SQLite, which commands share with `fleet serve`."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

from fedbus_broker.security.acl import FleetMember, MemberRole
from fedbus_core.errors import FedbusError

SCHEMA = """
CREATE TABLE members (
    id TEXT PRIMARY KEY COLLATE NOCASE, role TEXT NOT NULL, public_key TEXT NOT NULL,
    certificate TEXT NOT NULL, issued REAL NOT NULL, expires REAL NOT NULL,
    coordinates INTEGER NOT NULL, places INTEGER, via TEXT, revoked INTEGER NOT NULL
);
CREATE TABLE serials (serial TEXT PRIMARY KEY, id TEXT NOT NULL COLLATE NOCASE);
CREATE TABLE broker (written INTEGER NOT NULL, loaded INTEGER NOT NULL);
INSERT INTO broker VALUES (0, 0);
"""


@dataclass(slots=True)
class MemberEntry:
    """One member's row in the database. Its id is never reused, even after it is revoked."""

    id: str
    role: MemberRole
    public_key: str = ""  # empty for a site's device, which is here only to be revoked
    certificate: str = ""  # the newest
    issued: float = 0
    expires: float = 0
    coordinates: bool = False
    places: int | None = None  # how many more devices an enrolment kit lets in
    via: str | None = None  # the enrolment kit that let it in
    revoked: bool = False

    @property
    def member(self) -> FleetMember:
        return FleetMember(self.role, self.id, bool(self.coordinates), bool(self.revoked))


class MembersDb:
    """The members' database, open for one transaction, which commits when the block ends."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._run = database.execute

    @staticmethod
    def create(file: Path) -> None:
        file.touch(0o600, exist_ok=False)
        with closing(sqlite3.connect(file)) as database:
            database.executescript(f"BEGIN; {SCHEMA} COMMIT;")

    @classmethod
    @contextmanager
    def open(cls, file: Path, *, write: bool = False) -> Iterator["MembersDb"]:
        try:
            address = f"{file.as_uri()}?mode=rw"  # fail if the file is lost; never create it empty
            with closing(sqlite3.connect(address, 30, uri=True)) as database, database:
                database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield cls(database)
        except sqlite3.Error as error:
            raise FedbusError(f"Cannot use the fleet's register {file}: {error}.") from None

    def find(self, id: str) -> MemberEntry | None:
        row = self._run("SELECT * FROM members WHERE id = ?", (id,)).fetchone()
        return MemberEntry(*row) if row else None

    def entries(self) -> list[MemberEntry]:
        return [MemberEntry(*row) for row in self._run("SELECT * FROM members ORDER BY rowid")]

    def with_own_rules(self) -> list[FleetMember]:
        """The members that the ACL file must name: all but the devices that are not revoked."""
        rows = self._run("SELECT * FROM members WHERE role != 'device' OR revoked ORDER BY rowid")
        return [MemberEntry(*row).member for row in rows]

    def add(self, entry: MemberEntry) -> None:
        self._run("INSERT INTO members VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", astuple(entry))

    def update(self, entry: MemberEntry) -> None:
        self._run(
            "UPDATE members SET certificate = ?, issued = ?, expires = ?, places = ?, revoked = ? "
            "WHERE id = ?",
            (entry.certificate, entry.issued, entry.expires, entry.places, entry.revoked, entry.id),
        )

    def note_serial(self, serial: str, id: str) -> None:
        self._run("INSERT INTO serials VALUES (?, ?)", (serial, id))

    def revoked_serials(self) -> list[str]:
        rows = self._run("SELECT serial FROM serials JOIN members USING (id) WHERE revoked")
        return [serial for (serial,) in rows]

    def config_versions(self) -> tuple[int, int]:
        """The version of the broker's files that was last written, and the one last loaded."""
        written, loaded = self._run("SELECT written, loaded FROM broker").fetchone()
        return written, loaded

    def note_written(self) -> None:
        self._run("UPDATE broker SET written = written + 1")

    def note_loaded(self, version: int) -> None:
        self._run("UPDATE broker SET loaded = ?", (version,))
