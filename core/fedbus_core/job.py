"""A job's settings, as the job file gives them."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedbus_core import limits
from fedbus_core.aggregate_settings import (
    AggregateSettings,
    CompressionSettings,
    PrivacySettings,
    StopSettings,
)
from fedbus_core.data_settings import DataSettings
from fedbus_core.learning_settings import ModelSettings, TrainSettings
from fedbus_core.values import Id, Section

Auto = Literal["auto"]
Devices = Annotated[int, Field(ge=1, le=limits.DEVICES_IN_ROUND)]


class RoundSettings(Section):
    devices: Auto | Devices = "auto"
    """Updates wanted in a round. `"auto"` is `fraction` of the devices connected in the previous
    round, and at least 100 or all of them."""
    seconds: Auto | Annotated[float, Field(gt=0)] = "auto"
    """The second threshold: how long a round may take from its first request. `"auto"` follows
    the previous round."""
    fraction: float = Field(default=0.1, gt=0, le=1)
    """The share of the fleet that `devices = "auto"` wants."""
    over_select: float = Field(default=1.3, ge=1, le=10)
    """The first threshold is `devices` times this, where that many are connected. With 1.0, a run
    repeats from its seed."""
    min_devices: int = Field(default=2, ge=1)
    """Round 1 waits for this many devices, and for their number to settle."""
    min_updates: Auto | Devices = "auto"
    """With fewer updates a round is skipped. `"auto"` is half of the most that a round of this
    job has wanted."""
    min_seconds: float = Field(default=0, ge=0)
    """A round lasts at least this long."""
    tags: Annotated[tuple[Id, ...], Field(max_length=limits.TAGS)] = ()
    """Only devices with all of these tags (`fedbus agent --tag`) take part."""
    max_staleness: int = Field(default=0, ge=0, le=10_000)
    """An update that misses its round may count, at a discount, up to this many rounds later.
    Rounds then do not wait for slow devices."""
    fair_share: bool = False
    """For slow devices that hold data of their own kind: in place of the discount, a late update
    is spread over as many rounds as it took."""


class Job(Section):
    name: str = Field(default="job", min_length=1, max_length=100)
    """Shown in status and logs."""
    rounds: int = Field(ge=1, lt=2**31)
    """How many rounds to commit. Skipped rounds do not count."""
    seed: int = Field(default=0, ge=0, lt=2**53)
    """Fixes the sample of devices and the order of their examples."""
    model: ModelSettings
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    round: RoundSettings = RoundSettings()
    compression: CompressionSettings = CompressionSettings()
    aggregate: AggregateSettings = AggregateSettings()
    stop: StopSettings | None = None
    privacy: PrivacySettings | None = None

    @model_validator(mode="after")
    def _sound_together(self) -> Self:
        if self.privacy and self.aggregate.method == "median":
            raise ValueError(
                '[privacy] needs [aggregate] method = "mean": its noise hides one device\'s '
                "share of a sum, and a median is no sum"
            )
        if self.round.fair_share and (self.privacy or self.aggregate.method == "median"):
            raise ValueError(
                "[round] fair_share lets one update weigh more than another, which [privacy] and "
                'method = "median" rule out'
            )
        if self.compression.upload == "topk" and self.aggregate.optimizer == "momentum":
            raise ValueError(
                'upload = "topk" delays most changes, and optimizer = "momentum" can then diverge; '
                'use upload = "int8"'
            )
        if self.round.fair_share and not self.round.max_staleness:
            raise ValueError("[round] fair_share is for late updates; set max_staleness too")
        if self.privacy and self.aggregate.clip:
            raise ValueError("[privacy] clips every update itself; remove [aggregate] clip")
        if self.privacy and self.stop and not self.stop.metric.startswith("test_"):
            raise ValueError(
                "under [privacy] devices publish no metrics, so [stop] can watch only one of the "
                "server's own, such as test_accuracy"
            )
        return self
