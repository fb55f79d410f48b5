"""The agent: it answers the server that speaks to it, and knows nothing of membership."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from random import Random

from fedbus_core import limits
from fedbus_core.errors import FedbusError
from fedbus_core.folder import Folder
from fedbus_core.messages.device import Decline, Delivery, Invite, Receipt, Rollcall
from fedbus_core.messages.transfer import Chunk, Missing, Pull
from fedbus_core.record import RoundOf
from fedbus_core.role import Role
from fedbus_core.task import Trainer
from fedbus_core.topics import Peer, Topics, check_id
from fedbus_edge_client.allowance import Allowance
from fedbus_edge_client.assignment import Assignment
from fedbus_edge_client.duty import Learner, Outcome
from fedbus_edge_client.installer import Installer
from fedbus_edge_client.memory import Memory, Recalled
from fedbus_edge_client.supplies import Stock, Supplies

HELLO_SECONDS = 60.0
# An update goes to disk unless it is quicker to make again, or the round ends first: flash wears.
KEEP_AFTER = 0.25
DISK_RATE = 25 * limits.MIB
ROUND_BYTES = 4 * limits.KIB  # of the small messages


class Agent(Role):
    def __init__(
        self,
        id: str,
        topics: Topics,
        trainer: Trainer,
        *,
        data: Path | None = None,
        folder: Folder | None = None,
        tags: Sequence[str] = (),
        allowance: Allowance | None = None,
        random: Random | None = None,
    ) -> None:
        super().__init__(Peer("device", id), topics, random)
        self.assignment: Assignment | None = None
        if len(tags) > limits.TAGS:
            raise FedbusError(f"A device can have {limits.TAGS} tags, not {len(tags)}.")
        self._tags = tuple(check_id(tag, "a tag") for tag in tags) or None
        self._latest: Outcome | None = None  # where the job takes late updates
        self._learner = Learner(id, trainer, data)
        self._memory = Memory(folder) if folder else None
        self._stock = Stock()
        self._allowance = allowance
        self.installer = Installer(self, self._stock, self._memory, allowance, self._hello)
        self._recalling = self._memory is not None
        self._training: Assignment | None = None
        self._listening: str | None = None  # the filter of a server's model broadcast
        self._boot = self.nonce()
        self._counted: RoundOf | None = None
        self._error: str | None = None
        self._hello_at = self._keep_at = math.inf
        self._kept = False
        self.handle(Rollcall, self._on_rollcall)
        self.handle(Invite, self._on_invite)
        self.handle(Chunk, self._on_chunk)
        self.handle(Missing, self._on_missing)
        self.handle(Pull, self._on_pull)
        self.handle(Receipt, self._on_receipt)
        self.handle(Delivery, self.installer.on_delivery)

    def on_start(self) -> None:
        if self._memory:
            self.work(self._memory.recall, self._on_recalled, _cannot_recall)

    def _on_recalled(self, recalled: Recalled) -> None:
        self.installer.release, self._stock.brief = recalled.release, recalled.brief
        if recalled.update:
            self.assignment = self._assign(recalled.update[0], Peer("server", "unknown"))
            self.assignment.outcome = self._latest = recalled.update[1]
            self._kept = True
        self._recalling = False
        if self.connected:
            self.on_connect()

    def on_connect(self) -> None:
        super().on_connect()
        if self._recalling:
            return
        self._listening = None
        self.subscribe(self.topics.inbox(self.me, "server", "+"), self.topics.rollcall("+"))
        self._hello()

    def on_stop(self) -> None:
        self.say(online=False, clean=True, **self._details())
        if self._keep_at < math.inf:
            self._keep_update()
            self.work(lambda: None, lambda _: setattr(self, "stopped", True))
        else:
            self.stopped = True

    def tick(self) -> None:
        if self.due(self._keep_at):
            self._keep_update()
        if not self.connected:
            return
        if self.due(self._hello_at):
            self._hello()
        if self.assignment:
            self.assignment.tick()
        if self.installer.supplies:
            self.installer.supplies.fetcher.tick()

    def _details(self) -> dict[str, object]:
        release = self.installer.release
        return {
            "boot": self._boot,
            "released": release.edition if release else None,
            "model": RoundOf(release.job, release.round) if release else None,
            "counted": self._counted,
            "tags": self._tags,
            "error": self._error,
        }

    def _hello(self) -> None:
        self.say(online=True, **self._details())
        self._hello_at = self.now + HELLO_SECONDS * self.random.uniform(0.9, 1.0)
        self.wake(self._hello_at)
        self.wake(self.now + 1 if self.assignment and not self.assignment.answered else math.inf)

    def _on_rollcall(self, _: Peer, rollcall: Rollcall) -> None:
        self._hello_at = min(self._hello_at, self.now + self.random.uniform(0, rollcall.spread))
        self.wake(self._hello_at)

    def _assign(self, invite: Invite, server: Peer) -> Assignment:
        return Assignment(self, invite, server, self._supplies(invite))

    def _supplies(self, invite: Invite) -> Supplies:
        def give_up() -> None:
            if self.assignment and self.assignment.supplies is supplies:
                self.assignment.give_up()

        blobs = invite.brief, self._learner.compression.form(invite)
        supplies = Supplies(self, self._stock, self._memory, blobs, self._train, give_up)
        return supplies

    def _on_invite(self, server: Peer, invite: Invite) -> None:
        last = self.assignment
        if last and last.invite.job == invite.job:
            order, seen = (invite.ballot, invite.round), (last.invite.ballot, last.invite.round)
            if order < seen:
                return
            if order == seen and last.requested and server != last.server:
                self._decline(server, invite, "has_a_server")
                return
        if last and last.is_for(invite):
            last.invite, last.server, last.answered = invite, server, False
        else:
            if last:
                last.give_up()
            self._forget_update()
            self.assignment = self._assign(invite, server)
        self._request()

    def _request(self) -> None:
        assignment = self.assignment
        assert assignment
        if self._training not in (None, assignment):
            self._decline(assignment.server, assignment.invite, "busy")
            return
        invite = assignment.invite
        if assignment.outcome is None and not self._training:
            if carried := self._latest and self._latest.carried_to(invite):
                assignment.outcome = carried
                self._keep_soon(carried, math.inf)
            elif assignment.supplies.form != self._learner.compression.form(invite):
                assignment.supplies = self._supplies(invite)
        if not self._allowed(assignment):
            return
        shared = assignment.can_share()
        self._listen(assignment.server if shared else None)
        assignment.request(shared)
        self._train()

    def _allowed(self, assignment: Assignment) -> bool:
        """If the allowance has yet to answer, the request is made again when it has."""
        if self._allowance is None or assignment.allowed:
            return True
        if assignment.allowed is None:
            invite, size = assignment.invite, assignment.supplies.lacking + ROUND_BYTES
            ask = partial(
                self._allowance.refusal, size + invite.upload, training=not assignment.outcome
            )
            assignment.allowed = False
            self.work(ask, partial(self._on_allowance, assignment))
        return False

    def _on_allowance(self, assignment: Assignment, refusal: str | None) -> None:
        assignment.allowed = None if refusal else True
        if assignment is self.assignment:
            if refusal:
                self.log.info("sitting out", round=assignment.invite.round, reason=refusal)
                self._decline(assignment.server, assignment.invite, refusal)
            else:
                self._request()

    def _decline(self, server: Peer, invite: Invite, reason: str) -> None:
        topic = self.topics.round(invite.round, "request", server.id, self.me.id)
        self.publish(topic, Decline(job=invite.job, round=invite.round, reason=reason))

    def _listen(self, server: Peer | None) -> None:
        filter = self.topics.round("+", "model", server.id) if server else None
        if filter != self._listening:
            if self._listening:
                self.unsubscribe(self._listening)
            if filter:
                self.subscribe(filter)
            self._listening = filter

    def _train(self) -> None:
        assignment = self.assignment
        if not assignment or not assignment.requested or assignment.answered or self._training:
            return
        brief, model = assignment.supplies.brief, assignment.supplies.model
        if assignment.outcome or brief is None or model is None:
            return
        if not assignment.invite.everyone:
            self._listen(None)
        self._training = assignment
        perform = partial(self._learner.perform, assignment.invite, brief, model)
        self.work(perform, partial(self._on_trained, assignment, self.now))

    def _on_trained(self, assignment: Assignment, began: float, outcome: Outcome) -> None:
        self._training, assignment.outcome = None, outcome
        failure = outcome.announcement.failure
        if failure != self._error and (failure or assignment.invite.duty == "train"):
            self._error = failure
            self._hello()
        brief = assignment.supplies.brief
        self._latest = outcome if brief and brief.job.round.max_staleness else None
        if assignment is not self.assignment:
            assignment.announce(with_data=False)  # too late, but the next timer should know
            self._request()
            return
        assignment.answered = False
        assignment.announce()
        self._keep_soon(outcome, self.now - began)

    def _keep_soon(self, outcome: Outcome, training_seconds: float) -> None:
        if self._memory and outcome.announcement.update:
            cost = KEEP_AFTER + len(outcome.update) / DISK_RATE
            self._keep_at = self.now + (0 if training_seconds > cost else cost)
            self.wake(self._keep_at)

    def _keep_update(self) -> None:
        assignment, self._keep_at = self.assignment, math.inf
        if self._memory and assignment and assignment.outcome:
            self._kept = True
            self.work(partial(self._memory.keep_update, assignment.invite, assignment.outcome))

    def _forget_update(self) -> None:
        if self._memory and self._kept:
            self.work(self._memory.forget_update)
        self._kept, self._keep_at = False, math.inf

    def _all_supplies(self) -> list[Supplies]:
        both = (self.assignment.supplies if self.assignment else None, self.installer.supplies)
        return [supplies for supplies in both if supplies]

    def _on_chunk(self, server: Peer, chunk: Chunk) -> None:
        wanted = [s.fetcher.on_chunk(server, chunk) for s in self._all_supplies()]
        fetch = self.assignment and self.assignment.supplies.fetcher.fetches.get(chunk.name)
        if not any(wanted) or (fetch and fetch.download.setbacks):
            self._listen(None)

    def _on_missing(self, server: Peer, missing: Missing) -> None:
        for supplies in self._all_supplies():
            supplies.fetcher.on_missing(server, missing)

    def _on_pull(self, server: Peer, pull: Pull) -> None:
        if self.assignment and server == self.assignment.server:
            self.assignment.on_pull(pull)

    def _on_receipt(self, server: Peer, receipt: Receipt) -> None:
        assignment = self.assignment
        if assignment and server == assignment.server and assignment.on_receipt(receipt):
            if receipt.refused is None and assignment.invite.duty == "train":
                self._counted = RoundOf(receipt.job, receipt.round)
            if receipt.refused in (None, "closed", "late"):
                self.log.info(
                    "round done", round=receipt.round, outcome=receipt.refused or "counted"
                )
            else:
                self._latest, self._error = None, receipt.refused
                self.work(self._learner.compression.forget_unsent, size=0)
                self.log.warning("update refused", round=receipt.round, reason=receipt.refused)


def _cannot_recall(error: Exception) -> None:
    raise FedbusError(f"Cannot use the state folder: {error}") from error
