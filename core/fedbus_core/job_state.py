"""A job as the fleet has committed it: how far it has come, and the blobs that hold its model."""

from typing import Literal, NamedTuple

from pydantic import Field

from fedbus_core.blob import Blob
from fedbus_core.screening import Baseline
from fedbus_core.settings.round import RoundSettings
from fedbus_core.values import Amount, Count, Id, MetricValues, Value

Phase = Literal["running", "scoring", "paused", "finished", "stopped"]
NO_HISTORY = Blob.of(b"")


class PreviousRound(Value):
    """What the next round's thresholds and limits follow."""

    connected: Count
    requests: Count
    bytes: Count
    slowest: Amount  # seconds from a request to its report, late reports included
    timer: Amount  # the second threshold
    timed_out: bool
    skips: Count  # rounds skipped in a row
    most_wanted: Count
    typical: Baseline | None = None


class Budget(Value):
    """What each device may spend of its privacy."""

    participations: Count
    noise: Amount  # the standard deviation, in units of the clip
    divisor: Count
    fleet: Count


class Best(Value):
    round: Count
    weights: Blob
    scores: MetricValues
    unbeaten: Count = 0  # rounds since


class JobState(Value):
    id: Id
    name: str
    rounds: Count
    seed: Count
    settings: RoundSettings
    brief: Blob
    weights: Blob
    initial: Blob  # the weights of round 0
    previous: Blob | None = None  # the last `JobState` of the job before this one, as JSON
    fleet_size: Count | None = None  # where the submitter knows it, nothing needs to settle
    phase: Phase = "running"
    resumes: Phase = "running"  # the phase that was paused
    past_target: bool = False  # it was given more rounds after it had met its [stop] target
    round: Count = 0  # the last number used up
    committed: Count = 0  # rounds that count toward `rounds`
    history: Blob = NO_HISTORY
    line: str = ""  # the history's last line, as text, so that every server appends the same bytes
    measures: PreviousRound | None = None
    optimiser: Blob | None = None
    ledger: Blob | None = None
    pool: Blob | None = None  # of late updates
    budget: Budget | None = None
    best: Best | None = None
    notice: str | None = None  # for the operator, such as why the job ended early
    scores: MetricValues = Field(default_factory=dict)  # of the final model

    @property
    def history_name(self) -> str:
        return f"history-{self.id}.jsonl"

    @property
    def skips(self) -> int:
        """Rounds since the model last changed. An update from one of them is as good as new."""
        return self.measures.skips if self.measures else 0

    @property
    def active(self) -> bool:
        return self.phase in ("running", "scoring")

    @property
    def over(self) -> bool:
        return self.phase in ("finished", "stopped")


class RoundOf(NamedTuple):
    job: Id
    round: Count
