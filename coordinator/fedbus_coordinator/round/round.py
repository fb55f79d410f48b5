"""One attempt at a round, as the leader runs it: from the opening to the two triggers."""

from collections.abc import Sequence

from fedbus_coordinator.round import thresholds
from fedbus_coordinator.round.counter import Counter
from fedbus_coordinator.round.selection import Sample
from fedbus_coordinator.round.timer import Timer
from fedbus_coordinator.round.update_limits import UpdateLimits
from fedbus_core.consensus.record import Record
from fedbus_core.consensus.vote import Ballot
from fedbus_core.job_state import JobState
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import (
    ClosedBy,
    FirstTrigger,
    OpenRound,
    Progress,
    SecondTrigger,
    Thresholds,
)
from fedbus_core.protocol.device import Duty


class Round:
    def __init__(
        self, role: Role, ballot: Ballot, job: JobState, primary: str, connected: int
    ) -> None:
        self._role, self._ballot, self._job, self._primary = role, ballot, job, primary
        self._connected = connected
        self.number = job.round + 1
        self.duty: Duty = "score" if job.phase == "scoring" else "train"
        settings, previous = job.settings, job.measures
        if self.duty == "train":
            self.wanted = thresholds.updates_wanted(settings, previous, connected)
            self.min_updates = thresholds.min_updates(settings, previous, self.wanted)
            self.wanted = max(self.wanted, self.min_updates)
        else:
            self.wanted, self.min_updates = connected, 0
        self.threshold = thresholds.first_threshold(settings, self.wanted, connected)
        download = job.weights.size + job.brief.size
        seconds = thresholds.second_threshold(settings, previous, self.threshold, download)
        self.counter = Counter()
        self.timer = Timer(seconds, role.now)
        self.sample = Sample(self.threshold, connected)
        self.limits = UpdateLimits(previous.typical if previous else None, self.min_updates)
        self.first_trigger: FirstTrigger | None = None

    def advance(self, servers: Sequence[Progress], all_heard: bool) -> bool:
        """Act on the servers' counts. Returns whether the state must go out now."""
        counter = self.counter = Counter.of(servers)
        if counter.requests:
            self.timer.start(self._role.now)
        half_in = counter.updates >= max(self.min_updates, self.threshold / 2)
        if half_in and self.duty == "train" and self._job.settings.max_staleness:
            self.timer.cut_short(self._role.now)
        if all_heard and all(server.sealed for server in servers):
            return False
        news = all_heard and self.limits.decide(counter, servers, self.timer, self._role.now)
        sent = self.first_trigger

        if sent is None and all_heard:
            news |= self.sample.fill(self.threshold, counter, servers)
            nobody_left = not counter.pending and not counter.uninvited
            # Below `min_updates` the round would be lost, so it stays open for devices to return.
            if nobody_left and counter.requests >= self.min_updates:
                self.threshold = min(self.threshold, counter.requests)

        counted = counter.requests >= self.threshold
        if sent and sent.now:
            pass
        elif counter.updates >= self.wanted and (counter.owing or not (sent or counted)):
            self._broadcast_first_trigger(now=True, closed_by="count")
        elif self._role.due(self.timer.end):
            self._broadcast_first_trigger(now=True, closed_by="timer")
        elif sent is None and counted:
            self._broadcast_first_trigger(now=False, closed_by="count")
        return news or (self.duty == "score" and self.first_trigger is not sent)

    def _broadcast_first_trigger(self, *, now: bool, closed_by: ClosedBy) -> None:
        self.first_trigger = FirstTrigger(
            job=self._job.id,
            round=self.number,
            ballot=self._ballot,
            primary=self._primary,
            requests=self.counter.requests,
            thresholds=self._thresholds(),
            now=now,
            closed_by=closed_by,
        )
        if self.duty == "train":  # the final scoring is no round to those who watch
            topic = self._role.topics.round(self.number, "trigger", "first")
            self._role.publish(topic, self.first_trigger)

    def _thresholds(self) -> Thresholds:
        return Thresholds(devices=self.threshold, seconds=self.timer.seconds)

    def opening(self) -> OpenRound:
        return OpenRound(
            number=self.number,
            duty=self.duty,
            thresholds=self._thresholds(),
            wanted=self.wanted,
            min_updates=self.min_updates,
            connected=self._connected,
            draw=self.sample.draw,
            cutoff=self.sample.cutoff,
            short=self.sample.short,
            typical=self.limits.typical,
            final=self.limits.final,
            claims_wanted=self.limits.claims_wanted,
            trigger=self.first_trigger,
            requests=self.counter.requests,
            updates=self.counter.updates,
            elapsed=round(self.timer.elapsed(self._role.now), 2),
        )


def broadcast_second_trigger(
    role: Role, ballot: Ballot, before: Record | None, record: Record
) -> None:
    """If this commit ends a round, send the servers on to the next."""
    old, job = before.job if before else None, record.job
    if not old or not job or job.id != old.id or job.round == old.round:
        return
    trigger = SecondTrigger(
        job=job.id,
        round=job.round,
        ballot=ballot,
        outcome="committed" if job.committed > old.committed else "skipped",
        digest=job.weights.digest,
        record=record.id,
    )
    role.publish(role.topics.round(job.round, "trigger", "second"), trigger)
    role.publish(role.topics.round(job.round, "summary"), job.line.rstrip().encode())
    role.log.info("round over", round=job.round, outcome=trigger.outcome)
