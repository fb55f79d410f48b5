"""Some cells of each column of the user's data, and what `fedbus init` has made of them so far."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from fedbus.init.options import split_names
from fedbus_core.errors import FedbusError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.arrays import data_settings
from fedbus_edge_client.data.cells.names import (
    column_key,
    could_be,
    listed,
    quoted,
)
from fedbus_edge_client.data.formats.columns import ColumnFile

Sample = dict[str, list[str]]


@dataclass
class Columns:
    """The [data] keys that name columns, and what to tell the user about them."""

    keys: dict[str, Any]
    files: list[ColumnFile]
    labels: dict[str, int] | None = None  # rows for each; None if the target is a quantity
    left_out: dict[str, str] = field(default_factory=dict)  # a column, and what it holds
    notes: list[str] = field(default_factory=list)

    @property
    def settings(self) -> DataSettings:
        return data_settings(self.keys)


def named_columns(text: str | None, sample: Sample, file: ColumnFile) -> list[str]:
    """The columns that an option names, as the sample spells them."""
    found = []
    for name in split_names(text, list(sample)):
        alike = (
            own for own in sample if column_key(own) == column_key(name) or could_be(own, name)
        )
        if (own := name if name in sample else next(alike, None)) is None:
            raise FedbusError(
                f"{file.path} has no column {quoted(name)}; it has {listed(list(sample))}."
            )
        found.append(own)
    return list(dict.fromkeys(found))


def repeats(cells: list[str]) -> bool:
    """Whether a column of text has a few values, and is no free text."""
    return 2 * sum(count for count in Counter(cells).values() if count > 2) > len(cells)
