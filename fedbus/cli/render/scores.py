"""A scoring as text: the pooled metrics, and how they break down."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedbus.cli.render.text import count, figure, headline, table
from fedbus_core.metrics.breakdown import Row
from fedbus_core.metrics.names import PER_CLASS, RECALL

Scores = Mapping[str, Any]  # as `fedbus evaluate --json` prints them
WIDEST_MATRIX = 16  # classes


def score_lines(scores: Scores) -> Iterator[str]:
    examples = f", on {count(scores['examples'], 'held-out example')}" * bool(scores["examples"])
    yield f"Scored by {scores['scored']:,} of {count(scores['invited'], 'device')}{examples}."
    metrics, devices = scores["metrics"], scores.get("devices", {})
    parts = (
        table([(name, figure(name, metrics[name])) for name in headline(metrics, len(metrics))]),
        _classes(metrics, scores["confusion"]),
        spread_lines(scores),
        _rows("worst", {id: devices[id] for id in scores.get("worst", ())}),
        _rows("tag", scores.get("tags", {})),
        _rows("site", scores.get("sites", {})),
        (f"Warning: {warning}" for warning in scores["warnings"]),
    )
    for lines in filter(None, map(list, parts)):
        yield from ("", *lines)


def spread_lines(scores: Scores) -> Iterator[str]:
    if (spread := scores.get("spread")) is None or spread["devices"] < 2:
        return
    name, middle = spread["metric"], spread["quantiles"]
    least, low, median, high, most = (
        figure(name, value)
        for value in (spread["min"], middle["0.25"], middle["0.5"], middle["0.75"], spread["max"])
    )
    yield (
        f"Over {count(spread['devices'], 'device')}, {name} is {'about ' * scores['secure']}"
        f"{least} to {most}. The median is {median}, and the middle half has {low} to {high}."
    )
    if scores["secure"]:
        yield "Secure aggregation hides the scores of each device, tag and site."


def _classes(metrics: Mapping[str, float], confusion: Scores | None) -> Iterator[str]:
    """A row for each true class: its metrics, and what its examples were taken for."""
    labels = [name.removeprefix(RECALL) for name in metrics if name.startswith(RECALL)]
    labels = confusion["classes"] if confusion else labels
    matrix = confusion["matrix"] if confusion and len(labels) <= WIDEST_MATRIX else None
    header = ["class", *(prefix.rstrip("_") for prefix in PER_CLASS)]
    rows = [header + (["predicted:", *labels] if matrix else [])]
    for at, label in enumerate(labels):
        own = [f"{metrics[p + label]:.1%}" if p + label in metrics else "-" for p in PER_CLASS]
        rows.append([label, *own, *(["", *map("{:,}".format, matrix[at])] if matrix else [])])
    return table(rows if labels else [])


def _rows(title: str, rows: Mapping[str, Row]) -> Iterator[str]:
    found = {name: value for row in rows.values() for name, value in row.items()}
    counts = [name for name in ("devices", "examples") if found.pop(name, None) is not None]
    names = headline(found)
    lines = [(title, *counts, *names)]
    for key, row in rows.items():
        sizes = (f"{row[name]:,}" if name in row else "-" for name in counts)
        lines.append((key, *sizes, *(figure(n, row[n]) if n in row else "-" for n in names)))
    return table(lines if rows else [])
