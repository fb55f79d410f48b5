"""A fleet folder: the authority, the members' database, the broker's files and the kits.

Each site has its own folder and authority. So a kit works with one broker only, and the only key at
a site that the hub accepts is the bridge's.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self

from fedbus.atomic_file import make_folder, sync_folder
from fedbus.fleet import settings as settings_file
from fedbus.fleet.kit import HUB_CHAIN, SETTINGS, Kit, certificate_files
from fedbus.fleet.members_db import MemberEntry, MembersDb, Versions
from fedbus.fleet.names import check_name
from fedbus.fleet.private_files import write_private
from fedbus.fleet.settings import HUB, Settings
from fedbus_broker.mqtt.address import Broker
from fedbus_broker.security import acl, mosquitto_config
from fedbus_broker.security.acl import MemberRole
from fedbus_broker.security.certificates import (
    AUTHORITY_SECONDS,
    DAY,
    EPOCH,
    Authority,
    key_digest,
    new_key,
    public_key,
)
from fedbus_broker.security.mosquitto_config import CA, CERT, CONFIGURATION, KEY, REVOKED, RULES
from fedbus_core.errors import FedbusError
from fedbus_core.protocol.topics import check_id

MEMBERS_DB = "register.sqlite"
REGISTRAR, REVOKER = (
    "fleet-registrar",
    "fleet-operator",
)  # the folder's own members, for `fleet serve`
ENROLMENT_DEVICES, ENROLMENT_DAYS = 100, 30.0
OPERATOR_DAYS = 365.0
EARLIEST = 1_767_225_600  # 1 January 2026. A clock that is before this has not been set.
AGENT_ROLES = ("device", "enrolment")  # of the kits that an agent takes


class FleetFolder:
    """Adds and revokes a fleet's members, and keeps their kits and the broker's files in step."""

    def __init__(self, path: Path, clock: Callable[[], float] = time.time) -> None:
        self.path, self.clock = path.expanduser().absolute(), clock
        if not str(self.path).isprintable():
            raise FedbusError(f"Mosquitto cannot take the path {str(self.path)!r}. Rename it.")
        with self._disk_errors():
            self.settings = Settings.read(self.path)
        self.broker = self.path / "broker"
        self.bridge = self.path / "bridge"  # at a site, the kit that the hub has made for it

    @classmethod
    @contextmanager
    def create(
        cls, path: Path, settings: Settings, clock: Callable[[], float] = time.time
    ) -> Iterator[Self]:
        """Yields a new fleet folder to add members to. It moves to `path` when the block ends."""
        path = path.expanduser().absolute()
        try:
            if path.exists() and any(path.iterdir()):
                raise FedbusError(
                    f"{path} is not empty, and a fleet's keys are never replaced. Name a new "
                    "folder, or add to a fleet with `fedbus fleet add`."
                )
            make_folder(path.parent)
            # On the same file system as `path`, which may be a mount, so that nothing is copied.
            beside = path if path.exists() else path.parent
            with tempfile.TemporaryDirectory(prefix=".fleet-", dir=beside) as scratch:
                folder = cls._create_files(Path(scratch, "new"), settings, clock)
                yield folder
                make_folder(path)
                path.chmod(0o700)
                # Moved one by one, since `path` may be a shell's working folder, or a mount.
                for entry in sorted(folder.path.iterdir(), key=lambda e: e.suffix == ".toml"):
                    entry.rename(path / entry.name)
                    sync_folder(path)  # so fleet.toml, the last, is never there without the rest
        except OSError as error:
            raise FedbusError(f"Cannot make a fleet in {path}: {error.strerror}.") from None
        cls(path).configure()

    @classmethod
    def _create_files(cls, path: Path, settings: Settings, clock: Callable[[], float]) -> Self:
        now, key = _checked_time(clock()), new_key()
        authority = Authority.create(f"Fedbus {settings.site} {settings.fleet}", now)
        own = _broker_certificate(authority, key, settings)
        write_private(path, {settings_file.FILE: settings.text()})
        write_private(path / "authority", {KEY: authority.key, CERT: authority.certificate})
        write_private(path / "broker", {CA: authority.certificate, CERT: own, KEY: key})
        write_private(path / "broker" / "conf.d", {})
        MembersDb.create(path / MEMBERS_DB)
        folder = cls(path, clock)
        folder.add("registrar", REGISTRAR)
        if settings.site == HUB:
            folder.add("operator", REVOKER, days=AUTHORITY_SECONDS / DAY)
        return folder

    @cached_property
    def authority(self) -> Authority:
        return self._signer(self.path / "authority")

    def members_db(self, *, write: bool = False) -> AbstractContextManager[MembersDb]:
        return MembersDb.open(self.path / MEMBERS_DB, write=write)

    def versions(self) -> Versions:
        with self.members_db() as db:
            return db.versions()

    def kit(self, id: str) -> Path:
        """The folder that a member's kit is written to."""
        return self.path / ("authority" if id in (REGISTRAR, REVOKER) else "kits") / id

    def site(self, name: str) -> Path:
        """The folder that a site's own fleet folder is written to."""
        return self.path / "sites" / name

    def add(
        self,
        role: MemberRole,
        id: str,
        *,
        coordinates: bool = False,
        places: int = ENROLMENT_DEVICES,
        days: float | None = None,
    ) -> Path:
        """Returns the kit's folder. `places` is how many devices an enrolment kit lets in."""
        entry = MemberEntry(id, role, coordinates=coordinates)
        entry.places = places if role == "enrolment" else None
        with self._disk_errors(), self.members_db(write=True) as db:
            check_name(db, self.settings.site, entry)
            self._admit(db, entry, self.kit(id), days, tagged=role != "device")
        return self.kit(id)

    def add_site(self, name: str, hosts: tuple[str, ...], port: int) -> Path:
        """Returns the site's own fleet folder."""
        entry = MemberEntry(name, "site")
        with self._disk_errors(), self.members_db(write=True) as db:
            check_name(db, self.settings.site, entry)
            return self._create_site(db, entry, hosts, port)

    def add_hosts(self, hosts: tuple[str, ...]) -> None:
        """Puts more names into the broker's certificate, and into the kits that are still here."""
        with self._disk_errors(), self.members_db(write=True) as db:
            settings = Settings.read(self.path)
            hosts = tuple(dict.fromkeys([*settings.hosts, *hosts]))
            self.settings = settings = settings.model_copy(update={"hosts": hosts})
            kits = [Kit.read(file) for file in self.path.glob(f"kits/*/{SETTINGS}")]
            own = _broker_certificate(self.authority, self._signer(self.broker).key, settings)
            write_private(self.broker, {CERT: own})
            write_private(self.path, {settings_file.FILE: settings.text()})
            for kit in kits:
                moved = kit.model_copy(update={"broker": settings.url})
                write_private(kit.folder, {SETTINGS: moved.text()})
            self._write_configuration()
            db.note_written()

    def issue(self, db: MembersDb, entry: MemberEntry, now: float, seconds: float) -> list[str]:
        """Issues a certificate for each of a member's seats, and saves the member.

        Each is valid from 1970, so one that is issued while the clock is ahead works afterwards.
        """
        ends = min(now + seconds, self.authority.expires)
        # An enrolment kit's certificates last as long as the authority, and the registrar enforces
        # its last day. So copies that have shipped can be extended.
        valid = self.authority.expires if entry.role == "enrolment" else ends
        users = [acl.user_name(entry.role, id) for id in acl.seat_ids(entry.member)]
        issued = [
            self.authority.issue(
                user, entry.public_key, EPOCH, valid, login=acl.login(user, entry.tag)
            )
            for user in users
        ]
        for certificate in issued:
            db.note_serial(certificate.serial, entry.id)
        entry.certificate, entry.issued, entry.expires = issued[0].pem, now, int(ends)
        db.save(entry)
        return [certificate.pem for certificate in issued]

    def reissue(
        self, id: str, days: float | None = None, hosts: tuple[str, ...] = (), port: int = 8883
    ) -> Path | None:
        """Revokes a member's key, and returns its new kit. An enrolled device gets none: it enrols.

        A site gets the kit of its bridge, or with `hosts` a whole new fleet folder.
        """
        with self._disk_errors(), self.members_db(write=True) as db:
            old = self.member(db, id)
            db.revoke(old)
            new = MemberEntry(
                old.id, old.role, coordinates=old.coordinates, places=old.places, via=old.via
            )
            if new.via:
                db.save(new)
                self.write_rules(db)
                return None
            if hosts:
                return self._create_site(db, new, hosts, port)
            self._admit(db, new, self.kit(new.id), days)
        return self.kit(new.id)

    def extend(self, id: str, *, places: int = 0, days: float | None = None) -> Path | None:
        """Adds places to a kit, or makes it last for `days` from now.

        Returns a folder if the kit needs new certificates for that. They are in it.
        """
        with self._disk_errors(), self.members_db(write=True) as db:
            entry = self.member(db, id)
            if entry.revoked:
                raise FedbusError(f"{id!r} is revoked. See `fedbus fleet reissue`.")
            entry.places = (entry.places or 0) + places if places else entry.places
            if days is not None:
                now = _checked_time(self.clock())
                ends = int(min(now + days * DAY, self.authority.expires))
                if ends < entry.expires and entry.role != "enrolment":
                    raise FedbusError(
                        f"The kit {id!r} lasts longer than that already. To end it sooner, use "
                        "`fedbus fleet reissue` with --days."
                    )
                if ends > (entry.kit_expires or 0):
                    certificates = self._issue_for_kit(db, entry, days * DAY)
                    write_private(self.kit(entry.id), certificate_files(certificates))
                    self.write_rules(db)
                    return self.kit(entry.id)
                entry.expires = ends
            db.save(entry)
        return None

    def member(self, db: MembersDb, id: str) -> MemberEntry:
        entry = db.find(check_id(id, "a member's id"))
        if entry is None or entry.id in (REGISTRAR, REVOKER):
            raise FedbusError(f"{self.path} has no member {id!r}. See `fedbus fleet list`.")
        return entry

    def revoke(self, ids: list[str], site: str | None = None) -> list[MemberEntry]:
        """Revokes members. With `site`, they are that site's devices, unknown so far to the hub."""
        entries = []
        with self._disk_errors(), self.members_db(write=True) as db:
            if site is not None and not ((found := db.find(site)) and found.role == "site"):
                raise FedbusError(f"{self.path} has no site {site!r}. See `fedbus fleet list`.")
            for id in ids:
                entry = db.find(check_id(id, "a member's id"))
                if entry is None and site and id.startswith(acl.site_prefix(site)):
                    entry = MemberEntry(id, "device", via=site)
                if entry is None or entry.id in (REGISTRAR, REVOKER):
                    raise FedbusError(
                        f"{self.path} has no member {id!r}, so nothing was revoked. See `fedbus "
                        "fleet list`. For a device of a site, give SITE.NAME and --site SITE."
                    )
                if site is not None and entry.via != site:
                    raise FedbusError(f"{id!r} is a member of the hub. Leave out --site.")
                db.revoke(entry)
                entries.append(entry)
            self.write_rules(db)
        return entries

    def configure(self, *, on_hold: bool = False) -> Path:
        """Writes the broker's files for where the folder is now. Returns the configuration.

        With `on_hold`, no member hears another until the daemons' revocations have been read.
        """
        with self._disk_errors(), self.members_db(write=True) as db:
            self._write_configuration()
            db.note_hold(on_hold)
            # Only `fleet serve` shuts out expired kits, since only it lets them in again if the
            # clock was wrong.
            db.note_expiry(0)
            self.write_rules(db)
        return self.broker / CONFIGURATION

    def follow_clock(self) -> None:
        """Shuts out operators and viewers as they expire, and lets them in if the clock goes back.

        The broker checks a certificate only at the start of a connection, which may last for years.
        """
        now = self.clock()
        with self.members_db() as db:
            if db.expired_kits() == db.expired_kits(now):
                return
        with self.members_db(write=True) as db:
            db.note_expiry(now)
            self.write_rules(db)

    def rules(self, db: MembersDb, on_hold: bool = False) -> str:
        """The text of the broker's ACL file."""
        return "\n".join([*acl.fleet_rules(self.settings.topics, db.with_own_rules(), on_hold), ""])

    def write_rules(self, db: MembersDb) -> None:
        """Writes the ACL file and the revocation list. `fleet serve` then reloads the broker."""
        serials = {serial for revoked in db.revocations() for serial in revoked.serials.split()}
        revoked = self.authority.revocation_list(serials)
        with self._disk_errors():
            write_private(self.broker, {RULES: self.rules(db, db.on_hold()), REVOKED: revoked})
        db.note_written()

    def _write_configuration(self) -> None:
        settings = self.settings
        lines = [*mosquitto_config.listeners(self.broker, settings.port, settings.interfaces)]
        if settings.site != HUB:
            kit = Kit.read(self.bridge)
            hub = Broker.parse(kit.broker).addresses
            lines += mosquitto_config.bridge(settings.topics, settings.site, hub, kit.folder)
            chain = self._hub_chain()  # it changes with the bridge's key
            for place in (self.path, *self.path.glob("kits/*/")):
                write_private(place, chain)
        write_private(self.broker / "conf.d", {})
        write_private(self.broker, {CONFIGURATION: "\n".join([*lines, ""])})

    def _create_site(
        self, db: MembersDb, entry: MemberEntry, hosts: tuple[str, ...], port: int
    ) -> Path:
        settings = self.settings.model_copy(update={"site": entry.id, "hosts": hosts, "port": port})
        with FleetFolder.create(self.site(entry.id), settings, self.clock) as site:
            self._admit(db, entry, site.bridge)
            site.add("server", acl.site_servers(entry.id)[0])
            site.add("enrolment", "enrolment")
        return self.site(entry.id)

    def _issue_for_kit(self, db: MembersDb, entry: MemberEntry, seconds: float) -> list[str]:
        certificates = self.issue(db, entry, _checked_time(self.clock()), seconds)
        entry.kit_expires = self.authority.expires if entry.role == "enrolment" else entry.expires
        db.save(entry)
        return certificates

    def _usual_days(self, role: MemberRole) -> float:
        if role in acl.RENEWING:
            return self.settings.days
        usual = {"enrolment": ENROLMENT_DAYS, "operator": OPERATOR_DAYS}
        return usual.get(role, AUTHORITY_SECONDS / DAY)

    def _admit(
        self,
        db: MembersDb,
        entry: MemberEntry,
        place: Path,
        days: float | None = None,
        *,
        tagged: bool = True,
    ) -> None:
        """Gives the member a new key, and writes its kit to `place`.

        If it is not `tagged`, the devices' common rules cover it, so the ACL file stays as it is.
        """
        settings, key = self.settings, new_key()
        entry.public_key = public_key(key)
        entry.tag = key_tag(entry.public_key) if tagged else ""
        certificates = self._issue_for_kit(db, entry, (days or self._usual_days(entry.role)) * DAY)
        if tagged:
            self.write_rules(db)
        kit = Kit(
            folder=place,
            role=entry.role,
            id=entry.id,
            fleet=settings.fleet,
            topic_prefix=settings.topic_prefix,
            site=settings.site,
            broker=settings.url,
            coordinates=entry.coordinates,
            seats=len(certificates),
            secure_only=settings.secure_only and entry.role in AGENT_ROLES,
        )
        if settings.site != HUB and entry.role in (*AGENT_ROLES, "server"):
            write_private(place, self._hub_chain())
        write_private(place, kit.files(self.authority.certificate, key, certificates))

    def _hub_chain(self) -> dict[str, str]:
        """The file that ties a site's authority to the hub's, through the bridge's certificate."""
        bridge = self._signer(self.bridge)
        hub = (self.bridge / CA).read_text()
        return {HUB_CHAIN: "\n".join([bridge.countersign(self.authority), bridge.certificate, hub])}

    def _signer(self, place: Path) -> Authority:
        """The key and the certificate in that folder."""
        with self._disk_errors():
            try:
                return Authority((place / KEY).read_text(), (place / CERT).read_text())
            except ValueError:
                raise FedbusError(f"The files in {place} are damaged. Restore them.") from None

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FedbusError(
                f"Cannot use {error.filename or self.path}: {error.strerror}. "
                "Run this as the owner of the fleet folder."
            ) from None


def key_tag(public: str) -> str:
    """The part of a login that tells this key from others of the same name. See `acl.login`."""
    return key_digest(public)[: acl.TAG_LETTERS]


def _broker_certificate(authority: Authority, key: str, settings: Settings) -> str:
    hosts = (*settings.hosts, settings.local.host)
    return authority.issue("broker", public_key(key), EPOCH, authority.expires, hosts).pem


def _checked_time(now: float) -> float:
    if now < EARLIEST:
        raise FedbusError(
            f"This machine's clock is in {time.gmtime(now).tm_year}, so what is made now would "
            "expire too soon. Set the clock, and try again."
        )
    return now
