"""A server's reports to the leader: at once when it has to act, else a few times a second."""

from fedbus_core.messages.control import HEARTBEAT, Report, ServerView, State
from fedbus_core.role import Role
from fedbus_fl_server.replica import Replica
from fedbus_fl_server.roster import Roster
from fedbus_fl_server.round import Round

COUNT_SECONDS = 0.02  # between reports that only bring the counts up to date


class Reporter:
    def __init__(self, role: Role, site: str, roster: Roster, replica: Replica) -> None:
        self.leaving = False
        self._role, self._site, self._roster, self._replica = role, site, roster, replica
        self._sequence = 0
        self._connected_at = self._sent_at = 0.0
        self._milestones: object = None
        self._counts: object = None

    def on_connect(self) -> None:
        self._connected_at, self._milestones = self._role.now, None

    def hurry(self) -> None:
        """A coordinator is new, or behind."""
        self._counts = None

    def report(self, state: State | None, round: Round | None) -> None:
        role, replica = self._role, self._replica
        vote = replica.vote
        if not role.connected or vote is None:
            return
        stored = (vote.promised, vote.accepted, vote.proposal and vote.proposal.id)
        milestones: object = (
            stored if vote.proposal else vote.promised,
            replica.trouble,
            self.leaving,
        )
        counts: object = (len(self._roster.online), replica.holds.copy())
        if round and (opening := round.opening):
            admission, intake = round.admission, round.intake
            answered = not admission.pending and (round.number, opening.draw, round.ballot)
            claimed = bool(intake.held) and (
                opening.claims_wanted,
                len(admission.owing) == len(intake.open),
            )
            milestones = milestones, answered, claimed
            counts = counts, len(admission.pending), len(admission.admitted), admission.uninvited
            counts = (
                counts,
                len(admission.owing),
                len(intake.open),
                bool(round.sealed),
                opening.draw,
            )
        pause = HEARTBEAT if counts == self._counts else COUNT_SECONDS
        if milestones == self._milestones and not role.due(self._sent_at + pause):
            return
        self._milestones, self._counts, self._sent_at = milestones, counts, role.now
        role.wake(role.now + HEARTBEAT)
        self._send(state, round)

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
            trouble=replica.trouble,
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
            leaving=self.leaving,
            progress=round.progress() if round else None,
        )
        role.publish(role.topics.report(*role.me), report)
