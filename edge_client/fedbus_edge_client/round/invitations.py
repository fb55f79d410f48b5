"""Which invitation a device follows, and when it requests, trains or declines."""

import math
from collections.abc import Callable
from functools import partial

from fedbus_core import limits
from fedbus_core.job_state import RoundOf
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Decline, Invite, Receipt
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Chunk, Pull
from fedbus_edge_client.model_download import ModelCache, ModelDownload
from fedbus_edge_client.rollback import RollbackDetector
from fedbus_edge_client.round.local_update import LocalUpdate, Outcome
from fedbus_edge_client.round.pending_update import PendingUpdate
from fedbus_edge_client.round.round import DeviceRound

ROUND_BYTES = 4 * limits.KIB  # of the small messages
INSIST_SECONDS = 3.5  # an invitation is repeated after two and four


class Invitations:
    def __init__(
        self, role: Role, learner: LocalUpdate, stock: ModelCache, error_changed: Callable[[], None]
    ) -> None:
        self.assignment: DeviceRound | None = None
        self.keeper = PendingUpdate(role, stock.memory)
        self.counted: RoundOf | None = None
        self.error: str | None = None
        self.listening: str | None = None  # the filter of a server's model broadcast
        self._role, self._learner, self._stock = role, learner, stock
        self._error_changed = error_changed
        self._lower = RollbackDetector(role, INSIST_SECONDS)
        self._training: DeviceRound | None = None
        self._latest: Outcome | None = None  # a later round may still want it

    def recall(self, invite: Invite, outcome: Outcome) -> None:
        server = Peer("server", "unknown")
        self.assignment = DeviceRound(self._role, invite, server, self._supplies(invite))
        self.assignment.outcome = self._latest = outcome
        self.keeper.on_disk = True

    def on_invite(self, server: Peer, invite: Invite) -> None:
        last = self.assignment
        if last and last.invite.job == invite.job:
            order, seen = (invite.ballot, invite.round), (last.invite.ballot, last.invite.round)
            if order < seen and not self._lower.insists(invite.ballot, last.invite.ballot):
                return
            if order == seen and last.requested and server != last.server:
                self._decline(server, invite, "has_a_server")
                return
        self._lower.reset()
        if last and last.is_for(invite):
            last.invite, last.server, last.answered = invite, server, False
        else:
            if last:
                last.supplies.close()
            self.keeper.forget()
            self.assignment = DeviceRound(self._role, invite, server, self._supplies(invite))
        self._request()

    def on_chunk(self, server: Peer, chunk: Chunk) -> None:
        fetcher = self.assignment.supplies.fetcher if self.assignment else None
        fetch = fetcher.fetches.get(chunk.name) if fetcher else None
        if not (fetcher and fetch and fetcher.on_chunk(server, chunk)) or fetch.download.setbacks:
            self._listen(None)

    def on_pull(self, server: Peer, pull: Pull) -> None:
        if self.assignment and server == self.assignment.server:
            self.assignment.on_pull(pull)

    def on_receipt(self, server: Peer, receipt: Receipt) -> None:
        assignment, log = self.assignment, self._role.log
        if not (assignment and server == assignment.server and assignment.on_receipt(receipt)):
            return
        if receipt.refused in ("closed", "late"):
            log.info("missed the round", round=receipt.round, reason=receipt.refused)
        elif receipt.refused:
            self._latest, self.error = None, receipt.refused
            self._role.work(self._learner.compression.forget_unsent, size=0)
            log.warning("update refused", round=receipt.round, reason=receipt.refused)
        elif assignment.invite.duty == "train":
            self.counted = RoundOf(receipt.job, receipt.round)
            log.info("update taken", round=receipt.round)

    def _supplies(self, invite: Invite) -> ModelDownload:
        blobs = invite.brief, self._learner.compression.form(invite)
        return ModelDownload(self._role, self._stock, blobs, self._train, self._give_up)

    def _give_up(self) -> None:
        if self.assignment:
            self.assignment.give_up()

    def _request(self) -> None:
        assignment = self.assignment
        assert assignment
        invite = assignment.invite
        if self._training not in (None, assignment):
            self._decline(assignment.server, invite, "busy")
            return
        if assignment.outcome is None and not self._training:
            if carried := self._latest and self._latest.carried_to(invite):
                assignment.outcome = carried
                self.keeper.keep(invite, carried, math.inf)
            else:
                self._latest = None
                if assignment.supplies.form != self._learner.compression.form(invite):
                    assignment.supplies.close()
                    assignment.supplies = self._supplies(invite)
        if self._allowed(assignment):
            shared = assignment.can_share()
            self._listen(assignment.server if shared else None)
            assignment.request(shared)
            self._train()

    def _allowed(self, assignment: DeviceRound) -> bool:
        """If the allowance has yet to answer, the request is made again when it has."""
        allowance = self._stock.allowance
        if allowance is None or assignment.allowed:
            return True
        if assignment.allowed is None:
            size = assignment.supplies.lacking + assignment.invite.upload + ROUND_BYTES
            ask = partial(allowance.refusal, size, training=not assignment.outcome)
            assignment.allowed = False
            self._role.work(ask, partial(self._on_allowance, assignment))
        return False

    def _on_allowance(self, assignment: DeviceRound, refusal: str | None) -> None:
        assignment.allowed = None if refusal else True
        if assignment is not self.assignment:
            return
        if refusal:
            self._role.log.info("sitting out", round=assignment.invite.round, reason=refusal)
            self._decline(assignment.server, assignment.invite, refusal)
        else:
            self._request()

    def _decline(self, server: Peer, invite: Invite, reason: str) -> None:
        self._listen(None)
        topic = self._role.topics.round(invite.round, "request", server.id, self._role.me.id)
        self._role.publish(topic, Decline(job=invite.job, round=invite.round, reason=reason))

    def _listen(self, server: Peer | None) -> None:
        filter = self._role.topics.round("+", "model", server.id) if server else None
        if filter != self.listening:
            if self.listening:
                self._role.unsubscribe(self.listening)
            if filter:
                self._role.subscribe(filter)
            self.listening = filter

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
        self._role.work(perform, partial(self._on_trained, assignment, self._role.now))

    def _on_trained(self, assignment: DeviceRound, began: float, outcome: Outcome) -> None:
        seconds = {"seconds": min(round(self._role.now - assignment.began, 3), 1e7)}
        outcome = Outcome(outcome.announcement.model_copy(update=seconds), outcome.update)
        self._training, assignment.outcome, self._latest = None, outcome, outcome
        failure = outcome.announcement.failure
        if failure != self.error and (failure or assignment.invite.duty == "train"):
            self.error = failure
            self._error_changed()
        if assignment is not self.assignment:
            assignment.announce(with_data=False)  # too late, but the next timer should know
            self._request()
            return
        assignment.answered = False
        assignment.announce()
        self.keeper.keep(assignment.invite, outcome, self._role.now - began)
