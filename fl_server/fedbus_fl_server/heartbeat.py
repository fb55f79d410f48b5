"""A server's reports to the leader."""

from collections.abc import Iterable
from itertools import islice

from fedbus_core.limits import MOST_NAMED
from fedbus_core.machine.role import Role
from fedbus_core.protocol import features
from fedbus_core.protocol.control import HEARTBEAT, Report, ServerView, State
from fedbus_core.secure.key_holder import KeyHolder
from fedbus_fl_server.checkpoints.replica import Replica
from fedbus_fl_server.devices.releases import ReleaseOffers
from fedbus_fl_server.devices.roster import Roster
from fedbus_fl_server.job import ActiveJob
from fedbus_fl_server.round.participants import Stage
from fedbus_fl_server.round.round import Round

COUNT_SECONDS = 0.02  # between reports that only bring the counts up to date


class Heartbeat:
    """Reports at once what the leader waits to hear, counts soon after, and else each second."""

    def __init__(
        self,
        role: Role,
        site: str,
        roster: Roster,
        replica: Replica,
        offers: ReleaseOffers,
        holder: KeyHolder,
    ) -> None:
        self._role, self._site, self._roster, self._replica = role, site, roster, replica
        self._offers, self._holder = offers, holder
        self._leaving = False
        self._sequence = 0
        self._connected_at = self._sent_at = 0.0
        self._milestones: object = None
        self._counts: object = None
        self._answered: object = None  # the last selection that all invited devices have answered

    def on_connect(self) -> None:
        self._connected_at, self._milestones = self._role.now, None

    def hurry(self) -> None:
        """A coordinator is new, or behind."""
        self._counts = None

    def leave(self) -> None:
        """Ask to be taken off the voters."""
        self._leaving = True

    def report(self, state: State | None, job: ActiveJob | None, jobs: Iterable[ActiveJob]) -> None:
        """`job` is the one whose turn it is."""
        role = self._role
        if not role.connected or self._replica.vote is None:
            return
        round = job.round if job and job.round and job.round.opening else None
        unreadable = {own.id: own.unreadable for own in jobs if own.unreadable}
        milestones, counts = self._read_milestones(unreadable, round), self._read_counts(round)
        pause = HEARTBEAT if counts == self._counts else COUNT_SECONDS
        if milestones == self._milestones and not role.due(self._sent_at + pause):
            return
        self._milestones, self._counts, self._sent_at = milestones, counts, role.now
        role.wake(role.now + HEARTBEAT)
        self._send(state, unreadable, round)

    def _read_milestones(self, unreadable: dict[str, str], round: Round | None) -> object:
        """Changes whenever something happens that the leader is waiting to hear."""
        replica = self._replica
        assert replica.vote
        votes = (
            replica.vote.promised,
            replica.vote.accepted,
            replica.stored,
            [*self._roster.audiences],
        )
        troubles = replica.trouble, replica.refused, unreadable, not self._holder.own
        own = votes, troubles, self._leaving, self._holder.proof_wanted
        if round is None or round.opening is None:
            return own, self._answered, False
        opening, count = round.opening, round.participants.count
        if not count(Stage.INVITED) or opening.shortfall:
            self._answered = (
                round.ballot,
                round.job.id,
                round.number,
                opening.selection,
                count(Stage.PASSED),
            )
        limits_awaited = bool(count(Stage.HELD)) and (
            opening.stats_wanted,
            not count(Stage.WORKING),
        )
        return own, self._answered, limits_awaited

    def _read_counts(self, round: Round | None) -> object:
        own = len(self._roster.online), set(self._replica.holds)
        if round is None:
            return own
        return own, round.uninvited, round.participants.counts(), round.waits, bool(round.sealed)

    def _send(self, state: State | None, unreadable: dict[str, str], round: Round | None) -> None:
        role, replica = self._role, self._replica
        assert replica.vote
        vote, own = replica.vote, replica.vote.committed
        job = own.job if own and own.id in replica.holds else None
        if own and state and state.committed and state.committed.id == own.id:
            if state.ballot == vote.promised and state.settled:
                vote = vote.model_copy(update={"committed": None})
        reach = {id: audience.reach() for id, audience in self._roster.audiences.items()}
        eligible, lacking = reach.get(job.id if job else "", (len(self._roster.online), ()))
        self._sequence += 1
        view = ServerView(
            round=job.round if job else None,
            digest=job.weights.digest if job else None,
            site=self._site,
            devices=len(self._roster.online),
            eligible=eligible,
            trouble=replica.trouble,
            copied=tuple(islice(self._roster.copied, MOST_NAMED)),
            lacking=lacking,
            ahead=self._offers.ahead,
            dropped=role.dropped.total(),
        )
        report = Report(
            session=role.session,
            sequence=self._sequence,
            features=features.OF_DAEMONS,
            vote=vote,
            holds=tuple(sorted(replica.holds)),
            intact=replica.intact,
            unreadable=unreadable | dict([replica.refused] if replica.refused else []),
            view=view,
            reach=reach,
            age=role.now - self._connected_at,
            reloads=replica.reloads,
            leaving=self._leaving,
            newest_stamp=self._offers.newest_stamp,
            counts=round.counts() if round else None,
            **self._holder.reported(),
        )
        role.publish(role.topics.report(*role.me), report)
