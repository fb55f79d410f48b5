"""The job file's [round] table."""

from typing import Annotated, Literal

from pydantic import Field

from fedbus_core import limits
from fedbus_core.values import Id, Section

Auto = Literal["auto"]
Devices = Annotated[int, Field(ge=1, le=limits.DEVICES_IN_ROUND)]


class RoundSettings(Section):
    """Who takes part in a round, and when it ends."""

    devices: Auto | Devices = "auto"
    """Updates wanted in a round. `"auto"` is `fraction` of the devices connected in the previous
    round, and at least 100 or all of them."""
    seconds: Auto | Annotated[float, Field(gt=0)] = "auto"
    """The second threshold: how long a round may take from its first request. `"auto"` follows
    the previous round, and stretches for slow devices."""
    fraction: float = Field(default=0.1, gt=0, le=1)
    """The share of the fleet that `devices = "auto"` wants."""
    over_select: float = Field(default=1.3, ge=1, le=10)
    """The first threshold is `devices` times this, where that many are connected. The extra
    devices stand in for those that stall, and count like the others."""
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
    """An update that misses its round may count up to this many rounds later. Rounds then wait
    for a slow device only when its update would be later than that."""
    fair_share: bool = False
    """A late update is spread over as many rounds as it took, so that its device keeps its share.
    It is true by default with `max_staleness`, where `[privacy]` or the median do not rule it out.
    With false, a late update counts once, at a discount."""
