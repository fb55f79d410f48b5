"""A server's reports to the leader: at once when it has to act, else a few times a second."""

from itertools import islice

from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import HEARTBEAT, Report, ServerView, State
from fedbus_fl_server.checkpoints.replica import Replica
from fedbus_fl_server.devices.roster import Roster
from fedbus_fl_server.round.round import Round

COUNT_SECONDS = 0.02  # between reports that only bring the counts up to date


class Heartbeat:
    def __init__(self, role: Role, site: str, roster: Roster, replica: Replica) -> None:
        self.leaving = False
        self._role, self._site, self._roster, self._replica = role, site, roster, replica
        self._sequence = 0
        self._connected_at = self._sent_at = 0.0
        self._milestones: object = None
        self._counts: object = None
        self._answered: object = None  # the last draw that all invited devices have answered

    def on_connect(self) -> None:
        self._connected_at, self._milestones = self._role.now, None

    def hurry(self) -> None:
        """A coordinator is new, or behind."""
        self._counts = None

    def report(self, state: State | None, round: Round | None) -> None:
        role = self._role
        if not role.connected or self._replica.vote is None:
            return
        milestones, counts = self._read_milestones(round), self._read_counts(round)
        pause = HEARTBEAT if counts == self._counts else COUNT_SECONDS
        if milestones == self._milestones and not role.due(self._sent_at + pause):
            return
        self._milestones, self._counts, self._sent_at = milestones, counts, role.now
        role.wake(role.now + HEARTBEAT)
        self._send(state, round)

    def _read_milestones(self, round: Round | None) -> object:
        """What the leader is waiting to hear."""
        vote = self._replica.vote
        assert vote
        own = (
            vote.promised,
            vote.accepted,
            self._replica.stored,
            self._replica.trouble,
            self.leaving,
        )
        if round is None or round.opening is None:
            return own, self._answered, False
        opening, admission, intake = round.opening, round.admission, round.intake
        if not admission.pending or opening.short:
            self._answered = round.ballot, round.number, opening.draw, len(admission.passed)
        all_claimed = len(admission.owing) == len(intake.open)
        return own, self._answered, bool(intake.held) and (opening.claims_wanted, all_claimed)

    def _read_counts(self, round: Round | None) -> object:
        own = len(self._roster.online), self._roster.eligibility.everyone, set(self._replica.holds)
        if round is None or round.opening is None:
            return own
        admission = round.admission
        invited = admission.uninvited, len(admission.pending), len(admission.admitted)
        return own, invited, len(admission.owing), len(round.intake.open), bool(round.sealed)

    def _send(self, state: State | None, round: Round | None) -> None:
        role, replica = self._role, self._replica
        assert replica.vote
        vote, own = replica.vote, replica.vote.committed
        job = own.job if own and own.id in replica.holds else None
        if own and state and state.committed and state.committed.id == own.id:
            if state.ballot == vote.promised and state.settled:
                vote = vote.model_copy(update={"committed": None})
        self._sequence += 1
        view = ServerView(
            round=job.round if job else None,
            digest=job.weights.digest if job else None,
            site=self._site,
            devices=len(self._roster.online),
            eligible=self._roster.count_candidates(),
            trouble=replica.trouble,
            copied=tuple(islice(self._roster.copied, 10)),
            dropped=role.dropped.total(),
        )
        report = Report(
            session=role.session,
            sequence=self._sequence,
            vote=vote,
            holds=tuple(sorted(replica.holds)),
            intact=replica.intact,
            view=view,
            age=role.now - self._connected_at,
            reloads=replica.reloads,
            leaving=self.leaving,
            progress=round.progress() if round else None,
        )
        role.publish(role.topics.report(*role.me), report)
