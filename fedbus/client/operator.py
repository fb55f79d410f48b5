"""The operator as a state machine: it watches the state, gives commands and moves blobs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, Any

from fedbus.client.unannounced import UnannouncedRole
from fedbus_core.blob import Blob, Buffer
from fedbus_core.job_state import NewJob
from fedbus_core.protocol.control import SILENCE, State
from fedbus_core.protocol.operator import (
    Command,
    DeviceList,
    DeviceListQuery,
    Holders,
    HoldersQuery,
    JobSettings,
    Query,
    Refusal,
    SettingsQuery,
    Verb,
)
from fedbus_core.protocol.topics import Peer, RoleName, Topics
from fedbus_core.protocol.transfer import Chunk, Missing, Pull
from fedbus_core.repeat import Repeat, seconds_of
from fedbus_core.revoked import Revoked
from fedbus_core.screening import Baseline
from fedbus_core.secure.holders import VouchedHolder
from fedbus_core.secure.terms import SecureJob
from fedbus_core.transfer.fetcher import Fetcher
from fedbus_core.transfer.sender import Sender

if TYPE_CHECKING:
    from fedbus_core.brief import Brief  # which loads numpy

REPEAT_SECONDS = 0.5


@dataclass(slots=True)
class SentCommand:
    """A command that repeats until it is answered, with the blobs that it names."""

    command: Command
    blobs: Mapping[str, Buffer]
    done: Callable[[str | None], None]  # with the reason, if it is refused
    repeat_at: float = 0.0


class Operator(UnannouncedRole):
    """The role behind every command that talks to a fleet. It gives one command at a time."""

    def __init__(
        self, id: str, topics: Topics, random: Random | None = None, role: RoleName = "operator"
    ) -> None:
        """With the role "viewer" it can only ask."""
        super().__init__(Peer(role, id), topics, random)
        self.state: State | None = None
        self.state_at = 0.0
        self.stored: State | None = None  # the broker's retained copy, which may be from any time
        self.on_state: Callable[[], None] = lambda: None
        self.on_device_list: Callable[[str, DeviceList], None] = lambda server, page: None
        self.on_settings: Callable[[str, JobSettings], None] = lambda server, answer: None
        self.holders: tuple[VouchedHolder, ...] | None = None  # for a new secure job
        self.fetcher = Fetcher(self)
        self._hears_device_lists = False
        self._sender = Sender(self)
        self._sent: SentCommand | None = None
        self.handle(State, self._on_state)
        self.handle(DeviceList, lambda server, page: self.on_device_list(server.id, page))
        self.handle(JobSettings, lambda server, answer: self.on_settings(server.id, answer))
        self.handle(Holders, self._on_holders)
        self.handle(Refusal, self._on_refusal)
        self.handle(Pull, self._on_pull)
        self.handle(Chunk, self._on_chunk)
        self.handle(Missing, self.fetcher.on_missing)

    def on_connect(self) -> None:
        super().on_connect()
        topics, self._hears_device_lists = self.topics, False
        steers = self.me.role == "operator"
        inbox = topics.inbox(self.me, "+" if steers else "server", "+")
        self.subscribe(inbox, topics.state)
        if steers:
            self.publish(topics.command(self.me.id), Query())
        self.fetcher.resume()
        if self._sent and self._sent.blobs:
            self._sender.on_connect()

    def on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        if retained and payload and (heard := self.read(topic, payload)):
            self.stored = heard[1] if isinstance(heard[1], State) else self.stored
        super().on_message(topic, payload, retained)

    def tick(self) -> None:
        self.fetcher.tick()
        self._sender.tick()
        if (sent := self._sent) and self.due(sent.repeat_at):
            self.publish(self.topics.command(self.me.id), sent.command)
            sent.repeat_at = self.now + REPEAT_SECONDS
            self.wake(sent.repeat_at)

    def submit(
        self,
        brief: "Brief",
        weights: Buffer,
        done: Callable[[str | None], None],
        fleet_size: int | None = None,
        baseline: Baseline | None = None,
        kind: str | None = None,
    ) -> str:
        """Returns the job's id."""
        job, encoded = brief.job, brief.encode()
        holders = tuple(holder.without_proof() for holder in brief.holders)
        # Trees only ever grow, and could not unlearn what has changed.
        repeat = (
            Repeat(seconds=seconds_of(job.repeat), afresh=bool(job.trees)) if job.repeat else None
        )
        submission = NewJob(
            id=self.nonce(),
            name=job.name,
            kind=kind or brief.kind,
            model=job.model.name,
            target=brief.target,
            requires=brief.requires(),
            rounds=job.rounds,
            seed=job.seed,
            settings=job.round,
            brief=Blob.of(encoded),
            weights=Blob.of(weights),
            baseline=baseline,
            fleet_size=fleet_size,
            repeat=repeat,
            secure=job.secure and SecureJob(holders=holders, min_devices=job.secure.min_devices),
        )
        blobs = {submission.brief.digest: encoded, submission.weights.digest: weights}
        self.command("submit", done, submission=submission, blobs=blobs)
        return submission.id

    def ask_holders(self) -> None:
        """The answer goes to `holders`. Ask again if it does not come."""
        self.publish(self.topics.command(self.me.id), HoldersQuery())

    def revoke(self, revoked: Revoked, done: Callable[[str | None], None], names: str = "") -> None:
        """Replaces the servers' list. `names` tells the audit trail who is new in it."""
        data = revoked.encode()
        blob = Blob.of(data)
        self.command("revoke", done, revoked=blob, names=names or None, blobs={blob.digest: data})

    def ask_device_list(self, server: str, after: str = "") -> None:
        """The page goes to `on_device_list`. Ask again if it does not come."""
        if not self._hears_device_lists:
            self.subscribe(self.topics.census("+"))
            self._hears_device_lists = True
        self.tell(Peer("server", server), DeviceListQuery(after=after))

    def ask_settings(self, server: str, brief: Blob) -> None:
        """The answer goes to `on_settings`. Ask again if it does not come."""
        self.tell(Peer("server", server), SettingsQuery(brief=brief.digest))

    def command(
        self,
        verb: Verb,
        done: Callable[[str | None], None],
        *,
        blobs: Mapping[str, Buffer] | None = None,
        **content: Any,
    ) -> None:
        """It applies to the state last seen, so call it once there is one."""
        record = self.state.committed if self.state else None
        command = Command(
            id=self.nonce(),
            verb=verb,
            after=record.command if record else None,
            **content,
        )
        self._sent = SentCommand(command, blobs or {}, done)
        if blobs:
            self._sender.on_connect()
        self.tick()

    def fetch(
        self, name: str, blob: Blob, done: Callable[[Buffer], None], lacking: Callable[[], None]
    ) -> None:
        servers = [Peer("server", id) for id in self.state.servers] if self.state else []
        if servers:
            self.fetcher.want(blob, servers, done, name=name, lacking=lacking)
        else:
            lacking()

    def _on_state(self, _: Peer, state: State) -> None:
        last = self.state
        if last and (state.ballot, state.sequence) <= (last.ballot, last.sequence):
            if self.now - self.state_at < SILENCE:  # after a silence it may be a new fleet's
                return
        self.state, self.state_at = state, self.now
        sent, record = self._sent, state.committed
        if sent and record and state.settled:
            new = sent.command.submission
            if record.command == sent.command.id or (new and record.find(new.id)):
                self._finish(sent, None)
        self.on_state()

    def _on_holders(self, _: Peer, answer: Holders) -> None:
        self.holders = answer.holders
        if self.state:
            self.on_state()

    def _on_refusal(self, _: Peer, refusal: Refusal) -> None:
        sent, record = self._sent, self.state.committed if self.state else None
        if sent is None or sent.command.id != refusal.command:
            return
        if refusal.outdated and sent.command.submission:  # a new job does not depend on the others
            after = {"after": record.command if record else None}
            sent.command = sent.command.model_copy(update=after)
        else:
            self._finish(sent, refusal.reason)

    def _finish(self, sent: SentCommand, refused: str | None) -> None:
        self._sent = None
        sent.done(refused)

    def _on_pull(self, server: Peer, pull: Pull) -> None:
        """An unknown blob gets no refusal: another command with this id may be sending it."""
        data = self._sent.blobs.get(pull.name) if self._sent else None
        if data is not None and server.role == "server":
            self._sender.send(self.inbox(server), pull, data)

    def _on_chunk(self, server: Peer, chunk: Chunk) -> None:
        self.fetcher.on_chunk(server, chunk)
