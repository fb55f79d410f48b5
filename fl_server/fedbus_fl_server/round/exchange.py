"""One attempt's exchange. Each server offers its sealed aggregate, and the primary proposes."""

import math
from functools import partial

from fedbus_core.blob import Blob, Buffer
from fedbus_core.consensus.record import Record
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import HEARTBEAT, Offer, Proposal, Step
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Chunk
from fedbus_fl_server.aggregation.arithmetic import Sum
from fedbus_fl_server.aggregation.round_stats import RoundStats
from fedbus_fl_server.checkpoints.replica import Replica
from fedbus_fl_server.round.merging import Merging
from fedbus_fl_server.round.proposal import Primary
from fedbus_fl_server.round.result import RoundResult
from fedbus_fl_server.round.round import Round


class Exchange:
    def __init__(
        self, role: Role, round: Round, base: Record, step: Step, replica: Replica, primary: Primary
    ) -> None:
        assert replica.brief
        self.blobs: dict[str, Buffer] = {}  # this server's aggregate, for the primary to pull
        self._role, self._round, self._base, self._step = role, round, base, step
        self._replica, self._primary, self._brief = replica, primary, replica.brief
        self._ballot = round.ballot
        self._merging: Merging | None = None
        if step.primary == role.me.id:
            window = replica.fetcher.window
            others = Sum(self._brief.manifest, round.intake.method.groups)
            self._merging = Merging(role, step, others, window, self.advance)
        self._done = False  # this server has played its part, or the attempt is over
        self._closed = False
        self._offer: Offer | None = None
        self._repeat_at = 0.0

    def close(self) -> None:
        self._done = self._closed = True
        self.blobs = {}
        if self._merging:
            self._merging.close()

    def advance(self) -> None:
        tally = self._round.sealed
        if self._done or tally is None:
            return
        if self._merging is None:
            self._done = True
            size = self._round.intake.sum.size / 8
            self._role.work(partial(self._wrap, tally), self._make_offer, size=size)
        elif self._merging.complete:
            self._done = True
            self._propose(tally, self._merging)

    def on_offer(self, server: str, offer: Offer) -> None:
        if self._merging and offer.ballot == self._ballot:
            self._merging.on_offer(server, offer)

    def on_chunk(self, sender: Peer, chunk: Chunk) -> bool:
        fetcher = self._merging.fetchers.get(sender.id) if self._merging else None
        return fetcher is not None and fetcher.on_chunk(sender, chunk)

    def tick(self) -> None:
        role = self._role
        for fetcher in list(self._merging.fetchers.values()) if self._merging else ():
            fetcher.tick()
        if self._offer and not self._closed and role.due(self._repeat_at):
            topic = role.topics.round(
                self._offer.round, "aggregate", self._step.primary, role.me.id
            )
            role.publish(topic, self._offer)
            self._repeat_at = role.now + HEARTBEAT

    def _wrap(self, tally: RoundStats) -> list[tuple[Blob, Buffer]]:
        parts = (tally.encode(), self._round.intake.sum.buffer())
        return [(Blob.of(part), part) for part in parts if part is not None]

    def _make_offer(self, parts: list[tuple[Blob, Buffer]]) -> None:
        self.blobs = {blob.digest: data for blob, data in parts}
        self._offer = Offer(
            job=self._round.job.id,
            round=self._round.number,
            ballot=self._ballot,
            tally=parts[0][0],
            sum=parts[1][0] if len(parts) > 1 else None,
        )
        self.tick()

    def _propose(self, own: RoundStats, merging: Merging) -> None:
        role, round = self._role, self._round
        assert round.opening and round.trigger and self._base.job
        tally = RoundStats()
        for part in (own, *(merging.tallies[server] for server in sorted(merging.tallies))):
            tally.add(part)
        closing = RoundResult(
            base=self._base,
            job=self._base.job,
            brief=self._brief,
            blobs=dict(self._replica.blobs),
            opening=round.opening,
            thresholds=round.trigger.thresholds,
            primary=role.me.id,
            voters=self._step.voters,
            record_id=role.nonce(),
            first_trigger=round.triggered - round.opened,
            seconds=role.now - round.opened,
            tally=tally,
        )

        def propose() -> tuple[Record, dict[str, Buffer]]:
            sums = merging.with_own(round.intake.sum)
            return self._primary.propose(closing, sums, self._replica.store.history)

        size = math.inf if self._primary.judge else round.intake.sum.size / 2
        role.work(propose, self._proposed, size=size)

    def _proposed(self, result: tuple[Record, dict[str, Buffer]]) -> None:
        record, blobs = result
        if self._merging:
            self._merging.close()
        if self._closed:
            return
        if len(self._step.servers) > 1:
            topic = self._role.topics.round(self._round.number, "merged", self._role.me.id)
            self._role.publish(topic, Proposal(ballot=self._ballot, record=record))
        self._replica.offer(self._ballot, record, blobs)
