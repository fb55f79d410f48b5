"""Some cells of each column of the user's data, and what `fedbus init` has made of them so far."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedbus.init.options import split_names
from fedbus_core.errors import FedbusError
from fedbus_core.settings.data import DataSettings
from fedbus_core.stats.holds import Holds
from fedbus_edge_client.data.arrays import data_settings
from fedbus_edge_client.data.cells.names import (
    UNREADABLE,
    column_key,
    could_be,
    in_full,
    listed,
    quoted,
)
from fedbus_edge_client.data.column_kinds import Sample, holds, sampled
from fedbus_edge_client.data.formats.columns import ColumnFile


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

    @property
    def sampled_files(self) -> list[ColumnFile]:
        return sampled(self.files)


def merged(samples: list[Sample]) -> tuple[Sample, dict[str, Holds]]:
    """The samples of several files as one, and what each column holds in most of their rows."""
    sample: Sample = {}
    votes: dict[str, Counter[Holds]] = {}
    spellings: dict[str, str] = {}
    readable = {name: None for own in samples for name in own if UNREADABLE not in name}
    for own in samples:
        earlier = dict(spellings)
        for spelled, cells in own.items():
            name = in_full(spelled, (other for other in readable if other not in own))
            spellings.setdefault(column_key(name), name)
            first = name if name in sample else earlier.get(column_key(name), name)
            sample.setdefault(first, []).extend(cells)
            votes.setdefault(first, Counter())[holds(name, cells)] += len(cells)
    return sample, {name: own.most_common(1)[0][0] for name, own in votes.items()}


def lacking(names: Iterable[str], headers: dict[Path, list[str]]) -> dict[str, list[Path]]:
    """For each column that only some files have, the others."""
    keys = {path: set(map(column_key, header)) for path, header in headers.items()}
    found = {}
    for name in names:
        key = column_key(name)
        others = [path for path in headers if key not in keys[path]]
        if others := [p for p in others if not any(could_be(own, name) for own in headers[p])]:
            found[name] = others
    return found


def named_columns(text: str | None, sample: Collection[str], file: ColumnFile | str) -> list[str]:
    """The columns that an option names, as the sample spells them. `file` is for an error."""
    found, source = [], file if isinstance(file, str) else file.path
    for name in split_names(text, list(sample)):
        alike = (
            own for own in sample if column_key(own) == column_key(name) or could_be(own, name)
        )
        if (own := name if name in sample else next(alike, None)) is None:
            raise FedbusError(
                f"{source} has no column {quoted(name)}; it has {listed(list(sample))}."
            )
        found.append(own)
    return list(dict.fromkeys(found))
