"""What `submit --wait` makes of a job: when to give up on it, and what became of its model."""

from collections.abc import Mapping

from fedbus_core.consensus.record import Record
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import JobState
from fedbus_core.protocol.control import State, Summary
from fedbus_core.protocol.reasons import AlertCode, WaitCode
from fedbus_core.release import Release

REFUSED_ROUNDS = 3  # in a row
# Devices send only the kind of an error, since its text may quote their data.
ADVICE = {
    "no_plan": "This job has bare weights, so start the agents with --trainer.",
    "no_data": "The agents find no examples: check their --data.",
    "missing_column": "The devices' files lack a column that [data] names.",
    "unknown_label": "The devices have labels that the job does not list in [data] classes.",
    "wrong_shape": "The data, or a trainer's weights, do not have the model's shape.",
    "wrong_result": "The trainer returns something else than Fedbus expects.",
    "diverged": "The loss is not finite: lower [train] learning_rate.",
    "unreadable_job": "The agents cannot read this job: upgrade them.",
    "secure_only": "The agents take part in secure jobs only: add [secure] to the job.",
    "spare_flash": "A private job keeps a count on disk: start the agents without --spare-flash.",
    "unknown_holder": "A key holder is revoked, or the agents' kits do not vouch for it.",
}
# Refusals that do not count here. If they go on, the fleet pauses the secure job and says why.
SPOILT = {"garbage", "wrong_envelope", "too_near", "unsteady_sizes"}
# A wait that will not end, if status has this warning too.
HOPELESS: dict[str, str] = {
    WaitCode.DEVICES: AlertCode.NOBODY_ABLE,
    WaitCode.READABLE_JOB: AlertCode.UNREADABLE_JOB,
}
STILL_THERE = "The job stays in the fleet, and goes on if that is mended. `fedbus stop` ends it."


def explained(refused: Mapping[str, int], faults: Mapping[str, str]) -> str:
    """The devices' failures, with the cure for the commonest and a device that has it."""
    reasons = ", ".join(f"{count} {reason}" for reason, count in refused.items())
    usual = max(refused, key=refused.__getitem__)
    advice = f" {ADVICE[usual]}" if usual in ADVICE else ""
    having = [device for device, cause in faults.items() if cause == usual]
    return f"{reasons}.{advice}" + (
        f" The agent's log on {min(having)} says more." if having else ""
    )


class Refusals:
    """Raises once a job is refused, and not just waiting."""

    def __init__(self, job: str, afterwards: str = f"\n{STILL_THERE}") -> None:
        self._job, self._skips, self._afterwards = job, 0, afterwards

    def on_line(self, line: Summary) -> None:
        refused = line.outcome == "skipped" and line.refused and SPOILT.isdisjoint(line.refused)
        self._skips = self._skips + 1 if refused else 0
        if self._skips >= REFUSED_ROUNDS:
            raise FedbusError(
                f"{self._skips} rounds in a row were skipped, with updates refused: "
                f"{explained(line.refused, line.faults)}{self._afterwards}"
            )

    def on_state(self, state: State | None) -> None:
        job = state.committed.find(self._job) if state and state.committed else None
        if job and job.paused_by_itself:
            raise FedbusError(job.notice)
        reason = state.reason_of(self._job) if state else None
        hopeless = HOPELESS.get(reason.code) if reason else None
        for alert in state.alerts if state else ():
            if (alert.code, alert.job) == (hopeless, self._job):
                raise FedbusError(alert.text + self._afterwards)


def release_of(job: JobState, record: Record | None) -> Release | None:
    """The release of the job's final model, if there is one."""
    final = job.id, job.weights
    return next(
        (r for r in (record.releases if record else ()) if (r.job, r.weights) == final), None
    )
