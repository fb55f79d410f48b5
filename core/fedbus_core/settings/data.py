"""The job file's [data] table."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fedbus_core.errors import FedbusError
from fedbus_core.values import Section

Name = Annotated[str, Field(min_length=1)]
# Labels are often numbers, and `classes = [1, 2, 3]` can mean only one thing.
_AS_TEXT = BeforeValidator(lambda label: str(label) if type(label) is int else label)
Label = Annotated[Name, _AS_TEXT]
Category = Annotated[str, _AS_TEXT]
Codes = tuple[float | Name, ...]
Names = Annotated[tuple[Name, ...], Field(min_length=1)]
# The keys that release 0.1.0 knows. Its agents pass over any other.
FIRST_KEYS = {"target", "features", "classes", "mean", "scale", "holdout", "window", "stride"}
FIRST_KEYS |= {"max_examples", "decimal"}
# These only keep faulty rows out, so an agent that passes over them can still take part.
TARGET_KEYS = {"target_mean", "target_std"}
NEEDS = (
    ("target_mean", "target_std"),
    ("target_std", "target_mean"),
    ("stride", "window"),
    ("horizon", "window"),
    ("interval", "time"),
    ("names_from", "values_from"),
    ("values_from", "names_from"),
    ("names_from", "time"),
    ("names_from", "features"),
    ("names_from", "interval"),
)


class DataSettings(Section):
    """How each device turns its files into examples."""

    files: Name | Annotated[Names, Field(max_length=64)] | None = None
    """The job's files within the agent's `--data`: a pattern such as `"pump/*"`, or a list of
    them. By default, all."""
    target: Name | Names | None = None
    """The column to predict, or several columns of numbers. An .npz file holds `x` and `y`."""
    features: Names | None = None
    """The columns that the model reads, in its order. `fedbus run` fills it in from the data."""
    classes: Annotated[tuple[Label, ...], Field(min_length=2)] | None = None
    """The labels, in the order of the model's outputs. Labels that count from 0 need no list.
    `fedbus run` fills it in from the data."""
    categories: dict[Name, Annotated[tuple[Category, ...], Field(min_length=1)]] | None = None
    """The values of each feature that holds text, as in `{ mode = ["idle", "run"] }`. The model
    gets a value's place in its list. `""` makes a value of the empty cell."""
    missing: Codes | dict[Name, Codes] | None = None
    """Codes that stand for no reading, such as `[-999, "ERR"]`; or those of each column, as in
    `{ rh = [999] }`."""
    gaps: Literal["skip", "fill", "keep"] = "skip"
    """What becomes of a row that lacks a feature. `"fill"` takes the last reading in a series, or
    else `mean`. `"keep"` gives the model NaN; those of `fedbus init` fill and flag it."""
    mean: tuple[float, ...] | None = None
    """Subtracted from each feature. It becomes part of the model."""
    scale: tuple[Annotated[float, Field(gt=0)], ...] | None = None
    """Divides each feature, after `mean`. It becomes part of the model."""
    target_mean: tuple[float, ...] | None = None
    """For targets that are numbers: each one's mean. With `target_std`, it shows a device that its
    target's sensor is broken, or has another unit. `fedbus init` writes both."""
    target_std: tuple[Annotated[float, Field(gt=0)], ...] | None = None
    """Each target's standard deviation."""
    holdout: float = Field(default=0.1, ge=0, lt=1)
    """The share that each device keeps for scoring."""
    window: int | None = Field(default=None, ge=1, lt=2**31)
    """Rows in one example, for sensor series."""
    stride: int | None = Field(default=None, ge=1, lt=2**31)
    """Rows from one window to the next. By default, `window`."""
    horizon: int | None = Field(default=None, ge=1, lt=2**31)
    """For a forecast: the target is that many rows after the window's last. It may then be a
    feature too."""
    time: Name | Names | None = None
    """The column of times, or those of the date and the time. No window spans a pause."""
    series: Name | None = None
    """The column that tells the machines in one file apart. No window spans two."""
    interval: float | None = Field(default=None, gt=0)
    """Seconds from one row to the next. Each row gets the last readings of its interval."""
    names_from: Name | None = None
    """For a log with one reading on each line: the column that names the reading. It needs
    `time` and `interval`."""
    values_from: Name | None = None
    """For such a log: the column that holds the reading."""
    max_examples: int | None = Field(default=None, ge=1)
    """Use only this many of the newest examples."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for CSV files whose own numbers leave it open, as `1,234` does."""
    columns: Names | None = None
    """The names of the columns, for CSV files that have no header."""
    encoding: Name | None = None
    """For text files that are not Unicode, such as `"cp1252"`."""
    table: Name | None = None
    """The table of an SQLite file, if several have the job's columns."""

    @property
    def patterns(self) -> tuple[str, ...]:
        return _several(self.files)

    @property
    def targets(self) -> tuple[str, ...]:
        return _several(self.target)

    @property
    def times(self) -> tuple[str, ...]:
        return _several(self.time)

    @property
    def file_columns(self) -> tuple[str, ...]:
        """The names that the job expects in a file's header."""
        readings = [self.names_from, self.values_from]
        names = readings if self.names_from else [*self.targets, *(self.features or ())]
        return tuple(dict.fromkeys(filter(None, [*names, *self.times, self.series])))

    def missing_in(self, column: str | None) -> Codes:
        """The column's codes for no reading. None stands for an array, which has no name."""
        if isinstance(self.missing, dict):
            return self.missing.get(column or "", ())
        return self.missing or ()

    @property
    def goes_beyond_first_release(self) -> bool:
        """Whether an agent of 0.1.0 would read the data in another way than this says."""
        later = self.model_dump(exclude=FIRST_KEYS | TARGET_KEYS, exclude_defaults=True)
        return any(later.values()) or isinstance(self.target, tuple)

    @field_validator("files")
    @classmethod
    def _within_data(cls, files: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
        for pattern in _several(files):
            path = PureWindowsPath(pattern)  # which knows both separators, and drives
            if path.anchor or ".." in path.parts or path.parts[:1] == ("~",):
                raise ValueError(
                    f"{pattern!r} leads out of the agent's --data. Give a pattern within it, "
                    'such as "pump/*"'
                )
        return files

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f'{name!r} is no encoding. Name one such as "cp1252"') from None
        return name

    @model_validator(mode="after")
    def _agree(self) -> Self:
        lists = {"features": self.features, "classes": self.classes, "target": self.targets}
        for key, names in (lists | (self.categories or {})).items():
            if twice := [name for name, count in Counter(names or ()).items() if count > 1]:
                raise ValueError(f"{key} lists {twice[0]!r} twice. Remove one")
        features = set(self.features or ())
        if not self.horizon and (both := [name for name in self.targets if name in features]):
            raise ValueError(
                f"the target {both[0]!r} is among the features. Remove it there, or set horizon"
            )
        if unread := sorted((self.categories or {}).keys() - features):
            raise ValueError(f"categories names {unread[0]!r}. List it under features too")
        if features and isinstance(self.missing, dict):
            if unread := sorted(self.missing.keys() - features - {*self.targets}):
                raise ValueError(f"missing names {unread[0]!r}. Name a feature or a target")
        if self.classes and len(self.targets) > 1:
            raise ValueError("classes need one target. Several targets must be numbers")
        for key, needed in NEEDS:
            if getattr(self, key) and not getattr(self, needed):
                article = "a " * (needed == "window")
                raise ValueError(f"{key} needs {article}{needed}. Add {needed}, or remove {key}")
        for key, numbers in ("mean", self.mean), ("scale", self.scale):
            if numbers is not None and self.features and len(numbers) != len(self.features):
                raise ValueError(
                    f"{key} has {len(numbers)} numbers for {len(self.features)} features. "
                    "Give one for each"
                )
        if self.mean is not None and self.scale is not None and len(self.mean) != len(self.scale):
            raise ValueError("mean and scale differ in length. Give one of each for each feature")
        counts = {len(self.target_mean or ()), len(self.target_std or ())}
        if any(counts) and (self.classes or len(counts | {len(self.targets) or max(counts)}) > 1):
            raise ValueError(
                "target_mean and target_std need one number for each target, and no classes"
            )
        return self

    def check_order(
        self, key: Literal["features", "classes"], trained: Sequence[str], model: str
    ) -> None:
        """A trained model's weights and scaling go by place, not by name."""
        names = getattr(self, key)
        if names and list(names) != list(trained) and set(names) == set(trained):
            raise FedbusError(
                f"{model} was trained with its {key} in another order. "
                f"Write this under [data]: {key} = {json.dumps(trained, ensure_ascii=False)}"
            )


def feature_axis(shape: Sequence[int | None], features: int, window: int | None) -> int | None:
    """The axis of an example along which `mean` and `scale` apply. None if none is that long."""
    axes = [axis for axis, size in enumerate(shape) if size == features]
    return (axes[0] if window or axes[0] == 0 else axes[-1]) if axes else None


def _several(names: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names or ()
