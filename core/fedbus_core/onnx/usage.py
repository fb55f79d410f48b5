"""What an exported model says about its own use, so that it is fed what training saw."""

from typing import Any, Literal

from fedbus_core.onnx.plan import ExampleSpec
from fedbus_core.values import Value

USAGE = "fedbus.usage"  # the key in the file's metadata
SPLIT = "fedbus.split"  # the key that says how `fedbus run` divided one file among the devices

# "classes" has a score for each class. "logits" and "shares" are yes or no, at 0 or at 0.5.
Meaning = Literal["classes", "logits", "shares", "values", "anomaly_score"]


class Usage(Value):
    """How files become the model's input, and which output is its prediction."""

    data: dict[str, Any]  # the job's [data] table
    example: ExampleSpec
    output: str
    meaning: Meaning
