"""The fleet's statistics as a table, with a small histogram for each column."""

import math
import shlex
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from fedbus.cli.render.text import count, duration, secrecy, table
from fedbus.client.statistics import Statistics, devices_have, ticks_in_a_second, troubles
from fedbus_core.stats.query import LEAST_ROWS, MOST_VALUES
from fedbus_edge_client.data.cells.names import column_key, quoted
from fedbus_edge_client.data.series.log_columns import NAMES, VALUES

BLOCKS, ASCII = " ▁▂▃▄▅▆▇█", " .:-=+*#@"
HEADINGS = "Column", "Holds", "Count", "Missing", "Mean", "Std", "1%", "Median", "99%", "Histogram"


def statistics_lines(stats: Statistics) -> Iterator[str]:
    columns = stats["columns"]
    yield (
        f"{count(stats['rows'], 'row')} on {count(stats['devices'], 'device')}. "
        f"The query was {secrecy(stats['secure']).replace('update', 'device')}."
    )
    yield ""
    yield from table([HEADINGS, *(_row(name, own) for name, own in columns.items())])
    for name, own in columns.items():
        if "values" in own:
            yield ""
            yield from _values(name, own)
    notes = [*_log_notes(stats), *troubles(stats)]
    notes += (
        f"{devices_have(own['broken'], own['broken_on'])} {quoted(name)} far from the others'."
        for name, own in columns.items()
        if "broken" in own
    )
    if private := [quoted(name) for name, own in columns.items() if own["count"] is None]:
        notes.append(f"Too few devices fill {', '.join(private)} for masks to hide their figures.")
    if unsummed := [quoted(name) for name, own in columns.items() if "unsummed" in own]:
        notes.append(
            f"Some readings of {', '.join(unsummed)} are only counted: they are absurdly large, or "
            f"on a device with fewer than {LEAST_ROWS}, which sums them only under masks."
        )
    if skewed := [quoted(name) for name, own in columns.items() if _has_far_values(own)]:
        notes.append(
            f"A few readings of {', '.join(skewed)} lie far from the rest. If they are error "
            "codes, such as -999, leave them out with --missing."
        )
    yield from ["", *notes] if notes else ()


def _has_far_values(column: dict[str, Any]) -> bool:
    """Whether the standard deviation is larger than the whole range of 98% of the readings."""
    quantiles = column["quantiles"]
    if column["holds"] != "numbers" or not quantiles or "broken" in column:
        return False
    return bool(0 < quantiles["0.99"] - quantiles["0.01"] < column["std"])


def _log_notes(stats: Statistics) -> Iterator[str]:
    columns = stats["columns"]
    if stats["names_from"]:
        yield (
            f"Each line has one reading, named by {quoted(stats['names_from'])}. A device leaves "
            f"out a name that it has on fewer than {LEAST_ROWS} lines."
        )
    elif any(VALUES.fullmatch(column_key(name)) for name in columns):
        for name, own in columns.items():
            if own["holds"] == "text" and "values" not in own and NAMES.fullmatch(column_key(name)):
                yield f"If each line has one reading, add --count {shlex.quote(name)} to see each."


def _row(name: str, column: dict[str, Any]) -> list[str]:
    counts = [f"{column[key]:,}" if column[key] is not None else "" for key in ("count", "missing")]
    row = [name, column["holds"], *counts]
    if column["mean"] is not None:
        row += _figures(column)
    if column["quantiles"]:
        row.append(_bars(column["histogram"]["counts"]))
    return row + [""] * (len(HEADINGS) - len(row))


def _figures(column: dict[str, Any]) -> list[str]:
    """The mean, the standard deviation, and the three quantiles if they are known."""
    std, quantiles = column["std"], column["quantiles"]
    values = [column["mean"], *(quantiles[at] for at in ("0.01", "0.5", "0.99") if quantiles)]
    if ticks := ticks_in_a_second(column):
        mean, *rest = (f"{datetime.fromtimestamp(v / ticks, UTC):%Y-%m-%dT%H:%MZ}" for v in values)
        return [mean, duration(std / ticks), *rest]
    spread = (quantiles["0.75"] - quantiles["0.25"] if quantiles else 0) or std
    mean, *rest = (_figure(value, spread) for value in values)
    return [mean, f"{std:.4g}", *rest]


def _figure(value: float, spread: float) -> str:
    """With enough digits to show the spread, however large the value."""
    digits = 3 + math.ceil(math.log10(max(abs(value) / spread, 1))) if spread else 6
    return f"{value:.{min(max(digits, 4), 15)}g}"


def _bars(counts: list[int]) -> str:
    levels = BLOCKS if "utf" in (sys.stdout.encoding or "").lower() else ASCII
    return "".join(levels[math.ceil(8 * own / max(counts))] for own in counts)


def _values(name: str, column: dict[str, Any]) -> Iterator[str]:
    rows = [(text, f"{n:,}", f"{n / column['count']:.1%}") for text, n in column["values"].items()]
    yield from table([(name, "Rows", "Share"), *rows])
    if withheld := column["withheld"]:
        yield (
            f"Withheld: the value of {count(withheld, 'row')}. A device sends a value only if it "
            f"has it in {LEAST_ROWS} rows, and has at most {MOST_VALUES} different ones."
        )
