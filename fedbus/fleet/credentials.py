"""A daemon's own certificate. It lives in the state folder, since a kit may be read-only."""

import asyncio
import signal
import sys
from dataclasses import replace
from pathlib import Path
from random import SystemRandom
from typing import TYPE_CHECKING

import structlog

from fedbus.daemon.state_folder import StateFolder
from fedbus.fleet.enrolment import Answer, Applicant, Renewer, fingerprint
from fedbus.fleet.key_request import key_and_request
from fedbus.fleet.kit import Kit
from fedbus_broker.security.acl import KEEPERS, seat_id, user_name
from fedbus_broker.shell.shell import Shell
from fedbus_core.errors import FedbusError
from fedbus_core.machine.backoff import backoff

if TYPE_CHECKING:
    from fedbus.client.connection import ConnectionOptions

log = structlog.get_logger()

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 20.0  # seconds; it grows when many devices enrol at once


class Credentials:
    """Gets a daemon's certificate from its kit or by enrolling, and stores each renewal."""

    def __init__(
        self, connection: "ConnectionOptions", kit: Kit, id: str, folder: StateFolder
    ) -> None:
        self._connection, self._kit, self._id, self._folder = connection, kit, id, folder
        self._enrols = kit.role == "enrolment"
        self.user = user_name("device" if self._enrols else kit.role, id)
        # The files are named by a hash of their origin, so that a new origin gets new files. For an
        # enrolled device that is the fleet and the id: another enrolment kit changes nothing.
        source = kit.ca.read_text() + id if self._enrols else kit.certificate().read_text()
        tag = fingerprint(source)[:12]
        self._certificate = folder.path / f"cert-{tag}.pem"
        self._key = folder.path / f"key-{tag}.pem" if self._enrols else kit.key

    @property
    def held(self) -> bool:
        return self._certificate.exists()

    def obtain(self) -> None:
        """Copies the certificate from the kit, or enrols, waiting for as long as that takes."""
        try:
            if self.held:
                return
            if self._enrols:
                self._enrol()
            else:
                self._drop_holder_key()
                self._store(self._kit.certificate().read_text())
        except OSError as error:
            raise FedbusError(
                f"Cannot keep a certificate in {self._folder.path}: {error.strerror}. "
                "Check --state."
            ) from None

    def connection(self) -> "ConnectionOptions":
        return replace(self._connection, cert=self._certificate, key=self._key)

    def renewer(self) -> Renewer:
        return Renewer(
            self._connection.topics, self.user, self._certificate.read_text(), self._store
        )

    def _store(self, certificate: str) -> None:
        """Replaces the stored certificate, after checking that the new one matches the key."""
        trial = self._certificate.with_suffix(".new")
        self._folder.write(trial.name, certificate.encode())
        try:
            # Making a `Broker` loads the pair, and raises if they do not match.
            replace(self._connection.endpoint, cert=trial, key=self._key)
        finally:
            self._folder.delete(trial.name)
        self._folder.write(self._certificate.name, certificate.encode())

    def _drop_holder_key(self) -> None:
        """After a reissue, deletes the key for secure jobs: it may be stolen with the old kit."""
        names = self._folder.names()
        if self._kit.role in KEEPERS and any(name.startswith("cert-") for name in names):
            from fedbus_core.secure.key_holder import FILE  # which agents need not load

            self._folder.delete(FILE)

    def _enrol(self) -> None:
        kept = self._key.read_text() if self._key.exists() else None
        key, request = key_and_request(kept)
        # Store the key first: asking again with the same key uses up none of the kit's places.
        if key != kept:
            self._folder.write(self._key.name, key.encode())
        log.info("enrolling", device=self._id)
        try:
            answer = asyncio.run(self._apply(request))
        except asyncio.CancelledError:
            sys.exit(0)
        if answer.certificate is None:
            raise FedbusError(f"The fleet refused to enrol {self._id}. {answer.refused}")
        self._store(answer.certificate)
        log.info("enrolled", device=self._id)

    async def _apply(self, request: str) -> Answer:
        task, random, retries = asyncio.current_task(), SystemRandom(), 0
        assert task
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        while True:
            seat = random.randint(1, self._kit.seats)
            user = user_name("enrolment", seat_id(self._kit.id, seat))
            applicant = Applicant(self._connection.topics, user, self._id, request)
            broker = replace(self._connection.endpoint, cert=self._kit.certificate(seat))
            await Shell([applicant], broker, client_id=user).run()
            if applicant.answer:
                return applicant.answer
            await asyncio.sleep(random.uniform(0, backoff(retries, FIRST_PAUSE, LONGEST_PAUSE)))
            retries += 1


def is_of_another_fleet(state: Path, kit: Kit) -> bool:
    """Whether a state folder holds certificates, and the kit's authority has signed none."""
    from fedbus_broker.security.certificates import read_certificate

    try:
        authority, *held = (
            file.read_text("utf-8", "replace") for file in (kit.ca, *state.glob("cert-*.pem"))
        )
    except OSError:
        return False  # opening the folder then says what is wrong with it
    return bool(held) and not any(read_certificate(own, authority) for own in held)
