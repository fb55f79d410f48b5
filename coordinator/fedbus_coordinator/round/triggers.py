"""The two triggers: when each goes out, and what it says."""

from typing import NamedTuple

from fedbus_coordinator.round.counter import Counter
from fedbus_core.consensus.record import Record
from fedbus_core.consensus.vote import Ballot
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import ClosedBy, FirstTrigger, SecondTrigger


class TriggerDue(NamedTuple):
    """Why admission closes, and whether servers seal now or wait for admitted devices."""

    by: ClosedBy
    now: bool


def first_trigger_due(
    counter: Counter, threshold: int, enough: bool, timed_out: bool, sent: FirstTrigger | None
) -> TriggerDue | None:
    """It goes out at the first threshold, and once more if the round is to wait no longer.

    There are `enough` updates when those wanted are in, and every device that is still out has had
    its time. So over-selection passes over devices that stall, and not over slow ones.
    """
    if sent and sent.now:
        return None
    counted = counter.requests >= threshold
    if enough and (counter.owing or not (sent or counted)):
        return TriggerDue("count", now=True)
    if timed_out:
        return TriggerDue("timer", now=True)
    return TriggerDue("count", now=False) if counted and not sent else None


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
