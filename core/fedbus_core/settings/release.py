"""The job file's [release] table."""

from typing import Literal

from fedbus_core.values import Section


class ReleaseSettings(Section):
    """Whether a job's final model goes to the devices."""

    when: Literal["no_worse", "always", "never"] = "no_worse"
    """`"no_worse"` releases the final model unless it scores worse than the one that the devices
    hold, or cannot be compared with it. `fedbus release` hands over a model that was held back."""
