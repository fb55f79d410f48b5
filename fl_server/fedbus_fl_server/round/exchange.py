"""One attempt's exchange. Each server offers its sealed aggregate, and the primary proposes."""

from functools import partial

from fedbus_core.blob import Blob, Buffer
from fedbus_core.consensus.record import Record
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import HEARTBEAT, Offer, Step
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Chunk
from fedbus_fl_server.aggregation.aggregate import serves_once
from fedbus_fl_server.checkpoints.replica import Replica
from fedbus_fl_server.kinds.kind import Host, JobChanges, RoundResult, Timing
from fedbus_fl_server.round.merging import Merging, offered_parts
from fedbus_fl_server.round.proposal import Proposing
from fedbus_fl_server.round.round import Round
from fedbus_fl_server.round.sealing import Sealed


class Exchange:
    """Waits for the round to seal, and then plays this server's part: to offer, or to propose."""

    def __init__(
        self, role: Role, round: Round, base: Record, step: Step, replica: Replica, host: Host
    ) -> None:
        self.blobs: dict[str, Buffer] = {}  # this server's aggregate, for the primary to pull
        self._role, self._round, self._base, self._step = role, round, base, step
        self._host, self._ballot = host, round.ballot
        self._proposing = Proposing(role, replica, host, round.ballot, step)
        self._merging: Merging | None = None
        if step.primary == role.me.id:
            total, window = round.kind.aggregate(), replica.fetcher.window
            self._merging = Merging(role, step.servers, total, window, self.advance)
        self._done = False  # this server has played its part, or the attempt is over
        self._closed = False
        self._offer: Offer | None = None
        self._repeat_at = 0.0

    def close(self) -> None:
        self._done = self._closed = True
        self.blobs = {}
        self._proposing.close()
        if self._merging:
            self._merging.close()

    def advance(self) -> None:
        sealed = self._round.sealed
        if self._done or sealed is None:
            return
        if self._merging is None:
            self._done = True
            encode = partial(offered_parts, sealed.stats, sealed.aggregate)
            self._role.work(encode, self._make_offer, size=sealed.aggregate.size / 8)
        elif self._merging.complete:
            self._done = True
            self._propose(sealed, self._merging)

    def on_offer(self, server: str, offer: Offer) -> None:
        if self._merging and offer.ballot == self._ballot:
            self._merging.on_offer(server, offer)

    def on_chunk(self, sender: Peer, chunk: Chunk) -> bool:
        return self._merging is not None and self._merging.on_chunk(sender, chunk)

    def tick(self) -> None:
        role = self._role
        if self._merging:
            self._merging.tick()
        if self._offer and not self._closed and role.due(self._repeat_at):
            primary = self._step.primary
            topic = role.topics.round(self._offer.round, "aggregate", primary, role.me.id)
            role.publish(topic, self._offer)
            self._repeat_at = role.now + HEARTBEAT

    def _make_offer(self, parts: list[tuple[Blob, Buffer]]) -> None:
        self.blobs = {blob.digest: data for blob, data in parts}
        self._offer = Offer(
            job=self._round.job.id,
            round=self._round.number,
            ballot=self._ballot,
            head=parts[0][0],
            body=parts[1][0] if len(parts) > 1 else None,
        )
        self.tick()

    def _propose(self, own: Sealed, merging: Merging) -> None:
        role, round, total = self._role, self._round, merging.total
        timing = Timing(own.trigger, own.triggered, role.now - round.opened, self._host.clock())
        stats = merging.stats_with(own.stats)
        result = RoundResult(self._base, role.nonce(), own.opening, stats, timing)
        if serves_once(total):
            round.use_up()

        def conclude() -> tuple[RoundResult, JobChanges]:
            total.merge(own.aggregate.encode())  # last, since the total may take its body over
            if serves_once(total):
                own.aggregate.clear()
            return result, round.kind.finish(total, result)

        self._proposing.propose(conclude, self._base, total.size / 2)
        merging.close()
