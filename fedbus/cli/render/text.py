"""Numbers, and text from jobs and devices, as a terminal shows them."""

from collections.abc import Iterator, Mapping, Sequence

from fedbus_core.metrics.names import IMBALANCE, PER_CLASS, PERSONAL, RECALL, TEST

HEADLINE = ("accuracy", "test_accuracy", "mae", "test_mae", "loss", "test_loss", "train_loss")
LAST = ("auc", "test_auc", "f1", "test_f1", "rmse", "test_rmse")  # after the user's own metrics
UNEVEN = 2  # the imbalance ratio from which accuracy can hide a class that is missed
UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def printable(text: str) -> str:
    """Escapes control characters, so that untrusted text cannot move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def ago(seconds: float | None) -> str:
    return "-" if seconds is None else f"{duration(seconds)} ago"


def duration(seconds: float) -> str:
    unit, size = next((u, s) for u, s in UNITS if seconds >= 2 * s or s == 1)
    return f"{seconds // size:.0f} {unit}"


def headline(metrics: Mapping[str, float], most: int = 4) -> list[str]:
    """The names of the metrics that are most worth a place on a line.

    Where classes are uneven, the worst class's recall follows an accuracy, on top of `most`.
    So does the personal models' figure follow the shared model's.
    """
    others = sorted(n for n in metrics if n not in HEADLINE + LAST and not _is_detail(n))
    names = [name for name in (*HEADLINE, *others, *LAST) if name in metrics][:most]
    for scorer in "", TEST:
        recalls = [name for name in metrics if name.startswith(scorer + RECALL)]
        accuracy = scorer + "accuracy"
        if recalls and accuracy in names and metrics.get(scorer + IMBALANCE, 1) >= UNEVEN:
            names.insert(names.index(accuracy) + 1, min(recalls, key=metrics.__getitem__))
    pairs = ((name, PERSONAL + name) for name in names)
    return [name for pair in pairs for name in pair if name in metrics]


def _is_detail(name: str) -> bool:
    return name.removeprefix(TEST).startswith((*PER_CLASS, IMBALANCE, PERSONAL))


def figure(name: str, value: float) -> str:
    name = name.removeprefix(TEST).removeprefix(PERSONAL)
    is_share = name.endswith("accuracy") or name.startswith(RECALL)
    return f"{value:.1%}" if is_share and 0 <= value <= 1 else f"{value:.4g}"


def figures(metrics: Mapping[str, float], most: int = 4) -> str:
    return ", ".join(
        f"{printable(name)} {figure(name, metrics[name])}" for name in headline(metrics, most)
    )


def table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def secrecy(secure: bool) -> str:
    return "secure: servers see only sums" if secure else "not secure: servers see each update"
