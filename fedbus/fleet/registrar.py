"""The registrar: enrols devices and renews certificates, by the members' database."""

import math
from collections.abc import Callable

import structlog

from fedbus.fleet.enrolment import NO_REQUEST, Answer, Application, Renewal, fingerprint
from fedbus.fleet.folder import FleetFolder, key_tag
from fedbus.fleet.machine import SimpleMachine, decode
from fedbus.fleet.members_db import MemberEntry, MembersDb, Revocation
from fedbus.fleet.names import name_conflict
from fedbus_broker.security.acl import RENEWING, certified, certify, member_id, user_name
from fedbus_broker.security.certificates import DAY, read_certificate, requested_key
from fedbus_core.machine.machine import Publish
from fedbus_core.protocol.topics import Topics

log = structlog.get_logger()

QUESTION_BYTES = 8192
HEARD_SECONDS = 3600.0  # `heard` is kept to the hour, so that most questions write nothing

Decide = Callable[[str, Application | Renewal], Answer | None]


class Registrar(SimpleMachine):
    """The state machine that receives applications and renewals, and publishes the answers."""

    def __init__(self, topics: Topics, decide: Decide) -> None:
        """`decide` runs on a worker thread, with the sender's user name and the question."""
        super().__init__()
        self._topics, self._decide = topics, decide
        self.connected = False
        self._busy: set[str] = set()  # one question at a time from each, so a flood queues nothing

    def on_connect(self) -> None:
        self.connected = True
        self.subscribe(certify(self._topics, "+"))

    def on_disconnect(self) -> None:
        self.connected = False

    def on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        user = topic.rpartition("/")[2]
        if retained or user in self._busy or len(payload) > QUESTION_BYTES:
            return
        question = decode(payload, Application, Renewal)
        if not isinstance(question, Application | Renewal):
            return

        def done(answer: Answer | None) -> None:
            self._busy.discard(user)
            if answer:
                self.effects.append(Publish(certified(self._topics, user), answer.encode()))

        def failed(error: Exception) -> None:
            log.error("cannot answer", user=user, cause=str(error))
            done(None)

        self._busy.add(user)
        self.work(lambda: self._decide(user, question), done, failed)


class EnrolmentPolicy:
    """Decides who gets a certificate.

    Each decision is on disk before it is answered, and a repeated question gets the same answer.
    """

    def __init__(self, folder: FleetFolder) -> None:
        self._folder = folder
        self._lifetime = folder.settings.days * DAY

    def __call__(self, user: str, question: Application | Renewal) -> Answer | None:
        with self._folder.members_db(write=True) as db:
            asker = db.find(member_id(user))
            if asker is None and isinstance(question, Renewal):
                asker = self._readmit(db, user, question.certificate)
            if asker is None or asker.revoked or not asker.public_key:
                return None
            if isinstance(question, Application):
                entitled = asker.role == "enrolment" and user.endswith("@enrolment")
                return self._enrol(db, asker, question) if entitled else None
            entitled = asker.role in RENEWING and user == user_name(asker.role, asker.id)
            return self._renew(db, asker, question) if entitled else None

    def _enrol(self, db: MembersDb, kit: MemberEntry, application: Application) -> Answer:
        id, key = application.id, requested_key(application.request)
        known = db.find(id)
        if known and (known.id, known.public_key, known.revoked) == (id, key, False):
            # It has asked before, and the answer was lost.
            return Answer(ticket=application.ticket, certificate=known.certificate)
        if reason := self._objection(db, kit, id, key):
            log.warning("refused", device=id, kit=kit.id, reason=reason)
            return Answer(ticket=application.ticket, refused=reason)
        assert key and kit.places is not None
        # Only a reissued name is known here. Its tag tells the new key from the earlier ones.
        device = MemberEntry(id, "device", key, via=kit.id, tag=key_tag(key) if known else "")
        # A clock that is before the kit was made is behind, and would give an expired certificate.
        device.heard = now = max(self._folder.clock(), kit.issued)
        self._folder.issue(db, device, now, self._lifetime)
        if db.on_hold():
            db.note_provisional(id)
        if known:
            self._folder.write_rules(db)
        else:
            kit.places -= 1
            db.save(kit)
        log.info("enrolled", device=id, kit=kit.id, places_left=kit.places)
        return Answer(ticket=application.ticket, certificate=device.certificate)

    def _objection(self, db: MembersDb, kit: MemberEntry, id: str, key: str | None) -> str | None:
        extend = f"Run `fedbus fleet extend DIR {kit.id}` with"
        if self._folder.clock() >= kit.expires:
            return f"The enrolment kit has expired. {extend} --days."
        known = db.find(id)
        if not (known or kit.places):
            return f"The enrolment kit has let in all the devices that it may. {extend} --devices."
        if key is None:
            return NO_REQUEST
        if known and (known.id, known.public_key, known.revoked) != (id, "", False):
            return (
                "That name is taken. If this device has lost its key, run `fedbus fleet reissue "
                f"DIR {known.id}`. If not, give the agent another --id, or an empty state folder."
            )
        if db.revocation(id, key):
            return "Its key is revoked. Delete key-*.pem in its state folder, and start it again."
        return name_conflict(db, self._folder.settings.site, "device", id)

    def _readmit(self, db: MembersDb, user: str, certificate: str) -> MemberEntry | None:
        """Adds a device that holds a certificate of ours but is missing from the database.

        That happens when the database is restored from a backup older than the device.
        """
        held = read_certificate(certificate, self._folder.authority.certificate)
        if held is None or held.login != user or "@" in user:
            return None
        issued = held.expires - self._lifetime
        device = MemberEntry(user, "device", held.public_key, certificate, issued, held.expires)
        db.save(device)
        db.note_serial(held.serial, user)
        log.warning("entered a device that the register lacked", device=user)
        return device

    def _renew(self, db: MembersDb, member: MemberEntry, renewal: Renewal) -> Answer | None:
        now = self._folder.clock()
        known = renewal.ticket == fingerprint(member.certificate)
        if not known and not self._is_own(db, member, renewal.certificate):
            return None
        if member.heard is None or abs(now - member.heard) > HEARD_SECONDS:
            member.heard = now
            db.save(member)
        # A new certificate always outlasts the old, so no wrong clock takes away one that works.
        can_grow = member.expires < self._folder.authority.expires
        if can_grow and now >= member.expires - self._lifetime / 2:
            self._folder.issue(db, member, now, self._lifetime)
            log.info("renewed", member=member.id)
        if renewal.ticket != fingerprint(member.certificate):
            return Answer(ticket=renewal.ticket, certificate=member.certificate)
        wait = member.expires - self._lifetime / 2 - now if can_grow else math.inf
        # The wait is capped since it comes from a clock that may be behind.
        return Answer(ticket=renewal.ticket, seconds=min(wait, self._lifetime / 4) + 0.1)

    def _is_own(self, db: MembersDb, member: MemberEntry, certificate: str) -> bool:
        """Whether it is for the member's key. Another key with the same login is revoked.

        There is such a key if a device's name was given out again after a restore.
        """
        held = read_certificate(certificate, self._folder.authority.certificate)
        if held is None or held.user != user_name(member.role, member.id):
            return False
        if held.public_key == member.public_key:
            db.note_serial(held.serial, member.id)  # it may have been renewed since a backup
            return True
        earlier = Revocation(member.id, member.role, held.public_key, "", held.serial)
        if held.login == held.user and db.note_revocation(earlier):
            self._folder.write_rules(db)
            log.warning("revoked a key whose name has been given out again", member=member.id)
        return False
