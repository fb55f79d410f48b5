"""A fleet's members and their certificates, in SQLite, which commands share with `fleet serve`."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import NamedTuple

from fedbus_broker.security.acl import FleetMember, MemberRole
from fedbus_core.errors import FedbusError
from fedbus_core.values import Id

# Each step leads to the next format. SQLite's `user_version` is 0 after the first step.
SCHEMA = (
    """
    CREATE TABLE members (
        id TEXT PRIMARY KEY COLLATE NOCASE, role TEXT NOT NULL, public_key TEXT NOT NULL,
        certificate TEXT NOT NULL, issued REAL NOT NULL, expires REAL NOT NULL,
        coordinates INTEGER NOT NULL, places INTEGER, via TEXT, revoked INTEGER NOT NULL
    );
    CREATE TABLE serials (serial TEXT PRIMARY KEY, id TEXT NOT NULL COLLATE NOCASE);
    CREATE TABLE broker (written INTEGER NOT NULL, loaded INTEGER NOT NULL);
    INSERT INTO broker VALUES (0, 0)
    """,
    """
    ALTER TABLE members ADD tag TEXT NOT NULL DEFAULT '';
    ALTER TABLE members ADD kit_expires REAL;
    ALTER TABLE members ADD heard REAL;
    ALTER TABLE broker ADD kept INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE broker ADD on_hold INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE broker ADD is_backup INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE broker ADD expired_by REAL NOT NULL DEFAULT 0;
    CREATE INDEX members_by_role ON members (role);
    CREATE TABLE provisional (id TEXT PRIMARY KEY COLLATE NOCASE);
    CREATE INDEX serials_by_id ON serials (id);
    CREATE TABLE revocations (
        id TEXT NOT NULL COLLATE NOCASE, role TEXT NOT NULL, public_key TEXT NOT NULL,
        tag TEXT NOT NULL, serials TEXT NOT NULL, PRIMARY KEY (id, public_key)
    );
    UPDATE members SET kit_expires = expires WHERE via IS NULL AND (
        role NOT IN ('device', 'server', 'coordinator')
        OR (SELECT count(*) FROM serials WHERE id = members.id) = 1
    );
    INSERT INTO revocations
        SELECT id, role, public_key, '', coalesce(group_concat(serial, ' '), '')
        FROM members LEFT JOIN serials USING (id) WHERE revoked GROUP BY id
    """,
)
FORMAT = len(SCHEMA) - 1


@dataclass(slots=True)
class MemberEntry:
    """One member's row in the database. Only `fleet reissue` gives its id to another key."""

    id: str
    role: MemberRole
    public_key: str = ""  # empty for a device that is to enrol again, or is known by name only
    certificate: str = ""  # the newest
    issued: float = 0
    expires: float = 0
    coordinates: bool = False
    places: int | None = None  # how many more devices an enrolment kit lets in
    via: str | None = None  # the enrolment kit that let it in, or the site that it is at
    revoked: bool = False
    tag: str = ""  # of its key, if its logins have one: see `acl.login`
    kit_expires: float | None = None  # renewals leave the kit's own certificates as they are
    heard: float | None = None  # when it last asked about renewing

    @property
    def member(self) -> FleetMember:
        return FleetMember(self.role, self.id, bool(self.coordinates), bool(self.revoked), self.tag)


class Revocation(NamedTuple):
    """A key that never works again, whatever becomes of the name that it had."""

    id: Id
    role: MemberRole
    public_key: str  # empty for a device that is known by name only
    tag: str
    serials: str  # of its certificates, with spaces between


class Versions(NamedTuple):
    """Each change of the broker's files has the next number."""

    written: int  # to the files
    loaded: int  # by the broker
    kept: int  # a server or a coordinator has all the revocations up to this one


class MembersDb:
    """The members' database, open for one transaction, which commits when the block ends."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._run = database.execute
        self.snapshot = database.serialize  # gives the bytes of a whole database file

    @staticmethod
    def create(file: Path) -> None:
        """In the first format. `open` migrates it, as it does an older fleet's."""
        file.touch(0o600, exist_ok=False)
        with closing(sqlite3.connect(file)) as database:
            database.executescript(f"BEGIN; {SCHEMA[0]}; COMMIT;")

    @classmethod
    @contextmanager
    def open(cls, file: Path, *, write: bool = False) -> Iterator["MembersDb"]:
        try:
            address = f"{file.as_uri()}?mode=rw"  # fail if the file is lost; never create it empty
            with closing(sqlite3.connect(address, 30, uri=True)) as database, database:
                # EXTRA also syncs the folder, or a power cut could undo the last commit.
                database.execute("PRAGMA synchronous = EXTRA")
                _migrate(database, file)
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
        """Those whom the ACL file must name: all but the valid devices that have no tag."""
        rows = self._run(
            "SELECT * FROM members WHERE (role != 'device' OR tag != '') AND NOT revoked "
            "ORDER BY rowid"
        )
        # After a restore, a device that is added anew may share its login with a revoked key.
        # Only the list of revoked certificates tells those two apart.
        revoked = self._run(
            "SELECT DISTINCT role, id, tag FROM revocations AS old WHERE NOT EXISTS ("
            "SELECT * FROM members WHERE (id, role, tag) = (old.id, old.role, old.tag) "
            "AND public_key != '' AND NOT revoked)"
        )
        denied = [FleetMember(role, id, revoked=True, tag=tag) for role, id, tag in revoked]
        expired = self.expired_kits()
        members = (MemberEntry(*row).member for row in rows)
        return [replace(member, revoked=member.id in expired) for member in members] + denied

    def expired_kits(self, now: float | None = None) -> set[str]:
        """The operators and viewers that have expired by `now`, or by the time of `note_expiry`."""
        rows = self._run(
            "SELECT id FROM members WHERE role IN ('operator', 'viewer') AND NOT revoked "
            "AND expires <= coalesce(?, (SELECT expired_by FROM broker))",
            (now,),
        )
        return {id for (id,) in rows}

    def note_expiry(self, now: float) -> None:
        """The broker's rules are to shut out the operators and viewers that have expired by now."""
        self._run("UPDATE broker SET expired_by = ?", (now,))

    def save(self, entry: MemberEntry) -> None:
        """Adds the member, or replaces all that is known of it."""
        values = ", ".join("?" * len(fields(entry)))
        changes = ", ".join(f"{field.name} = excluded.{field.name}" for field in fields(entry))
        self._run(
            f"INSERT INTO members VALUES ({values}) ON CONFLICT (id) DO UPDATE SET {changes}",
            astuple(entry),
        )

    def note_serial(self, serial: str, id: str) -> None:
        self._run("INSERT OR IGNORE INTO serials VALUES (?, ?)", (serial, id))

    def revoke(self, entry: MemberEntry) -> None:
        """Revokes the member's present key, with every certificate that the key has had."""
        rows = self._run("SELECT serial FROM serials WHERE id = ?", (entry.id,))
        serials = " ".join(serial for (serial,) in rows)
        self.note_revocation(Revocation(entry.id, entry.role, entry.public_key, entry.tag, serials))
        self._run("DELETE FROM serials WHERE id = ?", (entry.id,))
        entry.revoked = True
        self.save(entry)

    def revocation(self, id: str, public_key: str) -> Revocation | None:
        rows = self._run(
            "SELECT * FROM revocations WHERE id = ? AND public_key = ?", (id, public_key)
        )
        return next((Revocation(*row) for row in rows), None)

    def note_revocation(self, new: Revocation) -> bool:
        """Stores it, and returns whether it has a key or a certificate that was not yet revoked."""
        known = self.revocation(new.id, new.public_key)
        serials = sorted({*new.serials.split(), *(known.serials.split() if known else ())})
        if known and len(serials) == len(known.serials.split()):
            return False
        merged = new._replace(serials=" ".join(serials))
        self._run("INSERT OR REPLACE INTO revocations VALUES (?, ?, ?, ?, ?)", merged)
        return True

    def revocations(self) -> list[Revocation]:
        rows = self._run("SELECT * FROM revocations ORDER BY id, public_key")
        # Sorted, so that two folders which know the same give the same list.
        return [
            Revocation(id, role, key, tag, " ".join(sorted(serials.split())))
            for id, role, key, tag, serials in rows
        ]

    def revoked_devices(self) -> list[str]:
        rows = self._run("SELECT id FROM members WHERE role = 'device' AND revoked")
        return [id for (id,) in rows]

    def expiry_by_role(self, now: float, warning: float) -> list[tuple[str, float, int]]:
        """For each role, the next expiry, and how many members are close to theirs.

        Close is within `warning` seconds and in the last quarter of the certificate's life, which a
        daemon that renews never reaches.
        """
        return self._run(
            "SELECT role, min(expires), sum(expires - :now < min(:warning, (expires - issued) / 4))"
            " FROM members WHERE expires > :now AND NOT revoked GROUP BY role",
            {"now": now, "warning": warning},
        ).fetchall()

    def places(self, now: float) -> dict[str, int]:
        """What is left of each enrolment kit that is neither revoked nor expired."""
        live = "role = 'enrolment' AND expires > ? AND NOT revoked"
        return dict(self._run(f"SELECT id, places FROM members WHERE {live}", (now,)))

    def on_hold(self) -> bool:
        """Whether `fleet serve` has started, and has yet to read the daemons' revocations."""
        return bool(self._run("SELECT on_hold FROM broker").fetchone()[0])

    def note_hold(self, on_hold: bool) -> None:
        self._run("UPDATE broker SET on_hold = ?", (on_hold,))

    def end_hold(self) -> None:
        """The folder has caught up with the daemons' revocations."""
        self._run("UPDATE broker SET on_hold = 0, is_backup = 0")
        self._run("DELETE FROM provisional")

    def is_backup(self) -> bool:
        """Whether `fleet backup` has made this folder, and it has not caught up since."""
        return bool(self._run("SELECT is_backup FROM broker").fetchone()[0])

    def note_backup(self) -> None:
        self._run("UPDATE broker SET is_backup = 1")

    def note_provisional(self, id: str) -> None:
        """The device has enrolled during the hold, so its kit may turn out to be revoked."""
        self._run("INSERT OR IGNORE INTO provisional VALUES (?)", (id,))

    def provisional(self) -> list[MemberEntry]:
        rows = self._run("SELECT members.* FROM provisional JOIN members USING (id)")
        return [MemberEntry(*row) for row in rows]

    def versions(self) -> Versions:
        return Versions(*self._run("SELECT written, loaded, kept FROM broker").fetchone())

    def note_written(self) -> None:
        self._run("UPDATE broker SET written = written + 1")

    def note_loaded(self, version: int) -> None:
        self._run("UPDATE broker SET loaded = ?", (version,))

    def note_kept(self, version: int) -> None:
        self._run("UPDATE broker SET kept = ?", (version,))


def _migrate(database: sqlite3.Connection, file: Path) -> None:
    """Brings the database to today's format, in one transaction."""

    def format() -> int:
        return int(database.execute("PRAGMA user_version").fetchone()[0])

    if format() == FORMAT:
        return
    with database:
        database.execute("BEGIN IMMEDIATE")
        if (found := format()) > FORMAT:  # read again, since another command may have been first
            raise FedbusError(
                f"{file} has format {found}, and this release reads up to {FORMAT}. "
                "Install a newer Fedbus."
            )
        for step in SCHEMA[found + 1 :]:
            for statement in step.split(";"):
                database.execute(statement)
        database.execute(f"PRAGMA user_version = {FORMAT}")
