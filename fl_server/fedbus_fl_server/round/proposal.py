"""The primary's last step in a round: from what the job's kind has decided to the next record."""

import math
from collections.abc import Callable

from fedbus_core.blob import Buffer
from fedbus_core.consensus.record import Record, Voters
from fedbus_core.consensus.vote import Ballot
from fedbus_core.job_state import PreviousRound
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import Proposal, Step, Summary
from fedbus_core.screening import Baseline, unpack_stats
from fedbus_core.shares import Dominant
from fedbus_fl_server.aggregation.missed_turns import SECTION as MISSED_TURNS
from fedbus_fl_server.aggregation.missed_turns import MissedTurns
from fedbus_fl_server.checkpoints.history import HistoryFile
from fedbus_fl_server.checkpoints.replica import Replica
from fedbus_fl_server.kinds.kind import Host, JobChanges, RoundResult


class Proposing:
    """Works out one attempt's proposal off the event loop, and hands it to all servers."""

    def __init__(
        self, role: Role, replica: Replica, host: Host, ballot: Ballot, step: Step
    ) -> None:
        self.ballot, self.window = ballot, replica.fetcher.window
        self._role, self._replica, self._host, self._step = role, replica, host, step
        self._closed = False

    def close(self) -> None:
        self._closed = True

    def propose(
        self, conclude: Callable[[], tuple[RoundResult, JobChanges]], base: Record, size: float
    ) -> None:
        """`conclude` is called as work, and touches `size` bytes."""
        assert base.job
        section, number = base.job.sections.get(MISSED_TURNS), base.job.round + 1
        missed_before = self._replica.blobs[section.digest] if section else None

        def build() -> tuple[Record, dict[str, Buffer]]:
            result, changes = conclude()
            _note_shares(result, changes, missed_before)
            history = self._replica.store.history(result.job)
            return _record(result, changes, self._step.voters, history), changes.blobs

        def built(proposal: tuple[Record, dict[str, Buffer]]) -> None:
            if self._closed:
                return
            if len(self._step.servers) > 1:
                topic = self._role.topics.round(number, "merged", self._role.me.id)
                self._role.publish(topic, Proposal(ballot=self.ballot, record=proposal[0]))
            self._replica.offer(self.ballot, *proposal)

        self._role.work(build, built, size=math.inf if self._host.evaluate else size)


def _record(
    result: RoundResult, changes: JobChanges, voters: Voters, history: HistoryFile
) -> Record:
    before = result.job
    if not (before.closing or changes.interim):
        line = _summary(result, changes).encode().decode() + "\n"
        changes.set(
            round=result.opening.number,
            committed=before.committed + changes.committed,
            history=history.extended(line),
            line=line,
            previous_round=_previous_round(result, before.previous_round, changes),
        )
        if changes.job.committed >= before.rounds and not changes.job.over:
            changes.set(phase="scoring", notice=None)
    releases = changes.releases or result.base.releases
    return result.base.child(result.record_id, voters, job=changes.job, releases=releases)


def _note_shares(result: RoundResult, changes: JobChanges, missed_before: Buffer | None) -> None:
    """Add a committed round to the job's account of who has had their share."""
    if not changes.committed:
        return
    stats, opening, missed = result.stats, result.opening, MissedTurns(missed_before)
    if stats.missed:
        changes.set_section(MISSED_TURNS, missed.add(stats.missed))
    shares = missed.shares(changes.job.shares, opening.sampled / max(opening.connected, 1))
    examples, device = stats.heaviest
    share = examples / changes.examples if changes.by_examples and changes.examples else 0.0
    # One of two devices has over half of the weight as a rule.
    if stats.updates > 1 and share > (0.5 if stats.updates > 2 else 0.9):
        dominant = Dominant(device=device, share=round(share, 4), examples=examples)
        shares = shares.model_copy(update={"dominant": dominant})
    changes.set(shares=shares)


def _summary(result: RoundResult, changes: JobChanges) -> Summary:
    stats, timing = result.stats, result.timing
    return Summary(
        job=changes.job.id,
        round=result.opening.number,
        outcome="committed" if changes.committed else "skipped",
        closed_by="timer" if stats.timed_out else "count",
        requests=stats.requests,
        updates=stats.updates,
        late=stats.late,
        examples=min(changes.examples, 2**63 - 1),
        servers=dict(sorted(stats.servers.items())),
        primary=timing.trigger.primary,
        thresholds=timing.trigger.thresholds,
        first_trigger=round(timing.triggered, 4),
        seconds=round(timing.ended, 4),
        time=round(timing.unix_time, 4),
        bytes_up=stats.bytes_up,
        bytes_down=stats.bytes_down,
        refused=stats.refused,
        scaled=stats.scaled,
        faults=stats.faults,
        digest=changes.job.weights.digest,
        size=None if changes.job.trees is None else changes.job.weights.size,
        trees=changes.job.trees,
        metrics=changes.metrics,
        of_training=changes.of_training or None,
        epsilon=changes.epsilon,
    )


def _previous_round(
    result: RoundResult, before: PreviousRound | None, changes: JobChanges
) -> PreviousRound:
    stats, opening = result.stats, result.opening
    baseline, announced = result.job.baseline_now, unpack_stats(stats.update_stats)
    # A round that few devices reached says too little of what is typical.
    if announced and len(announced) >= opening.min_updates:
        baseline = Baseline.of(announced).after(baseline)
    return PreviousRound(
        connected=opening.connected,
        requests=stats.requests,
        bytes=stats.bytes_up + stats.bytes_down,
        usual_seconds=round(stats.usual_seconds, 3),
        timer=result.timing.trigger.thresholds.seconds,
        timed_out=stats.timed_out,
        skips=0 if changes.committed else 1 + (before.skips if before else 0),
        most_wanted=max(opening.wanted, before.most_wanted if before else 0),
        baseline=baseline,
    )
