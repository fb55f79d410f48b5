"""The names of metrics, and which classes get metrics of their own."""

import re
from collections.abc import Sequence

from fedbus_core import limits

SKIPPED_ROWS = "skipped_rows"  # the one metric that is summed
IMBALANCE = "imbalance_ratio"  # the examples of the commonest class over those of the rarest
TRAIN, TEST = "train_", "test_"  # before a metric of training, and one of a server's test file
PERSONAL = "personal_"  # before a metric of the devices' personal models
RECALL, PRECISION, F1 = PER_CLASS = "recall_", "precision_", "f1_"

# Every state message carries the newest metrics, so not all of 1,000 classes can have their own.
RECALLS = 120  # the first classes, which have a recall
DETAILED = 16  # the classes of lowest recall, which have a recall, a precision and an F1
# A word in a metric's name that says which way is better.
LOWER = {"loss", "error", "err", "mae", "mse", "rmse", "mape", "nll", "perplexity", "wer", "cer"}
HIGHER = {"accuracy", "acc", "f1", "auc", "auroc", "r2", "iou", "miou", "dice", "map", "reward"}


def more_is_better(name: str) -> bool | None:
    """As far as the name tells. The first word that is known decides."""
    if name.removeprefix(TEST).startswith((RECALL, PRECISION)):  # a class may be called "error"
        return None
    words = re.split("[^a-z0-9]+", name := name.lower())
    if known := next((word for word in words if word in LOWER or word in HIGHER), None):
        return known in HIGHER
    return False if any(part in name for part in ("loss", "error", "mae", "mse")) else None


def may_be_held_out(name: str) -> bool:
    return name != SKIPPED_ROWS and not name.startswith(TRAIN)


def is_tallied(name: str) -> bool:
    """Whether a metric of this name can follow from a tally."""
    return name in ("f1", "auc", "rmse", IMBALANCE) or name.startswith(PER_CLASS)


def of_class(prefix: str, classes: Sequence[str] | None, index: int) -> str:
    """`classes` are the job's. Without them a class goes by its number."""
    name = f"{prefix}{classes[index] if classes and index < len(classes) else index}"
    if len(name) <= limits.METRIC_NAME_LENGTH:
        return name
    ending = f"~{index}"  # keeps apart long names that begin alike
    return name[: limits.METRIC_NAME_LENGTH - len(ending)] + ending
