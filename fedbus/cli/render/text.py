"""Numbers, and text from jobs and devices, as a terminal shows them."""

from collections.abc import Iterator, Mapping, Sequence

HEADLINE = ("accuracy", "test_accuracy", "mae", "test_mae", "loss", "test_loss", "train_loss")
UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def printable(text: str) -> str:
    """Escapes control characters, so that untrusted text cannot move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def ago(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    unit, size = next((u, s) for u, s in UNITS if seconds >= 2 * s or s == 1)
    return f"{seconds // size:.0f} {unit} ago"


def headline(metrics: Mapping[str, object], most: int = 4) -> list[str]:
    """The names of the metrics that are most worth a place on a line."""
    others = sorted(n for n in metrics if n not in HEADLINE and "recall_" not in n)
    return [*(name for name in HEADLINE if name in metrics), *others][:most]


def figure(name: str, value: float) -> str:
    return f"{value:.1%}" if name.endswith("accuracy") and 0 <= value <= 1 else f"{value:.4g}"


def figures(metrics: Mapping[str, float], most: int = 4) -> str:
    return ", ".join(
        f"{printable(name)} {figure(name, metrics[name])}" for name in headline(metrics, most)
    )


def table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
