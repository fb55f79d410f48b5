"""Asking the registrar for a certificate: the messages, and the member's side as a state machine.

The topic names the sender. The registrar decides when a renewal is due, since a device's clock
cannot be trusted.
"""

import math
from collections.abc import Callable
from typing import Annotated

import structlog
from pydantic import Field

from fedbus.fleet.machine import SimpleMachine, decode
from fedbus_broker.security.acl import certified, certify
from fedbus_core.blob import digest
from fedbus_core.machine.backoff import backoff
from fedbus_core.machine.machine import Publish
from fedbus_core.protocol.topics import Topics
from fedbus_core.protocol.wire import Message
from fedbus_core.values import Amount, Id

log = structlog.get_logger()

FIRST_PAUSE = 1.0
ENROL_PAUSE, RENEW_PAUSE = 8.0, 6 * 3600.0  # the longest, between repeats
NO_REQUEST = "Its request is no signed request for a P-256 key."
SILENT_TRIES = 5  # about half a minute
SILENCE_CAUSE = (
    "`fedbus fleet serve` does not run, or this key is revoked or newer than a restored backup. "
    "See `fedbus fleet list`."
)

Pem = Annotated[str, Field(max_length=4096)]


class Application(Message):
    """Asks for a new device's certificate. The sender holds an enrolment kit."""

    type = "application"

    ticket: Id  # repeated in the answer, since devices share an enrolment kit's names
    id: Id
    request: Pem


class Renewal(Message):
    """Asks whether there is a newer certificate for the sender's key."""

    type = "renewal"

    certificate: Pem  # the one that it holds

    @property
    def ticket(self) -> str:
        return fingerprint(self.certificate)


class Answer(Message):
    """The registrar's reply: a certificate, a refusal, or how long to wait before asking again."""

    type = "answer"

    ticket: Id
    certificate: Pem | None = None
    refused: Annotated[str, Field(max_length=500)] | None = None
    seconds: Amount = RENEW_PAUSE  # until it is worth asking again


def fingerprint(text: str) -> str:
    """A hash of PEM text that ignores white space, since copying may change line endings."""
    return digest("".join(text.split()).encode())


class _Asker(SimpleMachine):
    """Repeats a question to the registrar, with back-off, until it is answered."""

    def __init__(
        self, topics: Topics, user: str, question: Application | Renewal, longest: float
    ) -> None:
        super().__init__()
        self._ask_on, self._hear_on = certify(topics, user), certified(topics, user)
        self._question = question
        self._longest = longest
        self._unanswered = 0  # how often the question has been sent
        self._ask_at = 0.0

    def on_connect(self) -> None:
        self.subscribe(self._hear_on)
        self.deadline = self._ask_at

    def on_disconnect(self) -> None:
        self.deadline = math.inf

    def on_timer(self) -> None:
        self.effects.append(Publish(self._ask_on, self._question.encode()))
        pause = backoff(self._unanswered, FIRST_PAUSE, self._longest)
        self.deadline = self._ask_at = self.now + pause
        self._unanswered += 1

    def on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        answer = decode(payload, Answer)
        if answer and answer.ticket == self._question.ticket and not retained:
            self._on_answer(answer)

    def _on_answer(self, answer: Answer) -> None:
        raise NotImplementedError


class Applicant(_Asker):
    """Applies for a certificate, and stops once it has the `answer`.

    It stops without one if it is disconnected, as when another device takes the same seat.
    """

    def __init__(self, topics: Topics, user: str, id: str, request: str) -> None:
        question = Application(ticket=fingerprint(request), id=id, request=request)
        super().__init__(topics, user, question, ENROL_PAUSE)
        self.answer: Answer | None = None

    def on_timer(self) -> None:
        if self._unanswered == 2:
            log.warning("waiting", what="a certificate. Check that `fedbus fleet serve` runs")
        super().on_timer()

    def on_disconnect(self) -> None:
        self.stopped = True

    def _on_answer(self, answer: Answer) -> None:
        self.answer, self.stopped = answer, True


class Renewer(_Asker):
    """Keeps a daemon's certificate renewed, on the daemon's connection. `store` saves a new one."""

    def __init__(
        self, topics: Topics, user: str, certificate: str, store: Callable[[str], None]
    ) -> None:
        super().__init__(topics, user, Renewal(certificate=certificate), RENEW_PAUSE)
        self._store = store

    def on_timer(self) -> None:
        # The broker tells no member that it has no rights, so this silence is the only sign.
        if self._unanswered == SILENT_TRIES:
            log.warning("the fleet folder does not answer", cause=SILENCE_CAUSE)
        super().on_timer()

    def _on_answer(self, answer: Answer) -> None:
        if pem := answer.certificate:
            self.work(lambda: self._store(pem), lambda _: self._on_stored(pem), _cannot_store)
        else:
            self._unanswered = 0
            self.deadline = self._ask_at = self.now + min(answer.seconds, RENEW_PAUSE)

    def _on_stored(self, certificate: str) -> None:
        log.info("renewed the certificate")
        self._question, self._unanswered = Renewal(certificate=certificate), 0
        self.deadline = self._ask_at = self.now


def _cannot_store(error: Exception) -> None:
    log.warning("cannot keep the renewed certificate", cause=str(error))
