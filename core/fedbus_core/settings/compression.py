"""The job file's [compression] table."""

from typing import Literal

from pydantic import Field

from fedbus_core.values import Section


class CompressionSettings(Section):
    """How models and updates are made smaller on their way."""

    upload: Literal["none", "float16", "int8", "topk"] = "none"
    """How a device sends its update. `"topk"` sends the largest changes as int8, and carries the
    rest over to the device's next update."""
    topk_share: float = Field(default=0.08, gt=0, le=1)
    """The share of the numbers that `"topk"` sends."""
    download: Literal["none", "float16", "int8"] = "none"
    """How a device gets the model to train. One that holds a recent model fetches only the
    difference. Checkpoints and the released model stay exact."""
