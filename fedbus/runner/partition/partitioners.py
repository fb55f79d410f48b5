"""The ways to partition one file's rows among devices: iid, shards and dirichlet."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus.runner.partition.source_file import NpzSource, Rows, TableSource
from fedbus_core.errors import FedbusError
from fedbus_edge_client.data.cells.labels import label_key
from fedbus_edge_client.data.cells.names import natural_order, quoted
from fedbus_edge_client.data.cells.numbers import readings
from fedbus_edge_client.data.schema import MAX_CLASSES

SHARDS = 2  # for each device
STRETCHES = 20  # of a series, for each device
QUANTILES = 10  # stand in for classes where the target is a quantity
FEWEST = 5  # rows or stretches that a device gets, where there are enough

SourceFile = TableSource | NpzSource


def partition(source: SourceFile, split: str, devices: int, window: int, seed: int) -> list[Rows]:
    """Each device's rows, in order. A series is partitioned in stretches of several windows."""
    kind, _, argument = split.partition(":")
    alpha = _alpha(argument) if kind == "dirichlet" else None
    if alpha is None and split not in ("iid", "shards"):
        raise FedbusError(
            f"--split is {quoted(split)}. Give iid, shards, dirichlet:ALPHA or by:COLUMN."
        )
    if (share := len(source) // devices) < window:
        raise FedbusError(
            f"{len(source)} rows are too few for {devices} devices of at least {window} each. "
            "Lower --devices."
        )
    length = 1 if window == 1 else min(share, window * max(8, share // STRETCHES // window))
    unit_of_row = np.minimum(np.arange(len(source)) // length, len(source) // length - 1)
    units = len(source) // length
    order, random = source.in_order(), np.random.default_rng(seed)

    if kind == "iid":
        owners = random.permutation(units) % devices
    else:
        classes = _classes(source.targets())[order][length // 2 :: length][:units]
        if alpha is None:
            owners = _shards(classes, devices, random)
        else:
            owners = _dirichlet(classes, devices, alpha, random)
    return [order[places] for places in groups(owners[unit_of_row], devices)]


def groups(owners: Rows, count: int) -> list[Rows]:
    ends = np.cumsum(np.bincount(owners, minlength=count))
    return np.split(np.argsort(owners, kind="stable"), ends[:-1])


def distinct(values: NDArray[Any]) -> tuple[list[str], Rows]:
    """The values in order, with spellings of one value merged, and each row's place among them."""
    spellings, which = np.unique(values, return_inverse=True)
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in spellings]
    keys = [label_key(text) for text in texts]
    names = dict(zip(keys, texts, strict=True))
    places = {key: at for at, key in enumerate(sorted(names, key=natural_order))}
    return [names[key] for key in places], np.array([places[key] for key in keys], np.intp)[which]


def _alpha(text: str) -> float:
    alpha = readings(text).get(".", math.nan)
    if not 0 < alpha < math.inf:
        raise FedbusError(f"ALPHA is {quoted(text)}. Give a number above 0, as in dirichlet:0.5.")
    return alpha


def _classes(targets: NDArray[Any]) -> Rows:
    names, which = distinct(targets)
    numbers = np.array([next(iter(readings(name).values()), math.nan) for name in names])
    if np.isnan(numbers).mean() > 0.5 or (
        len(names) <= MAX_CLASSES and not (numbers % 1 > 0).any()
    ):
        return which
    return np.argsort(np.argsort(numbers[which], kind="stable")) * QUANTILES // len(which)


def _shards(classes: Rows, devices: int, random: np.random.Generator) -> Rows:
    """Sorted by label and cut into shards, so that each device sees few labels."""
    count = min(SHARDS * devices, len(classes))
    shard = np.argsort(np.argsort(classes, kind="stable")) * count // len(classes)
    return np.asarray((random.permutation(count) % devices)[shard])


def _dirichlet(classes: Rows, devices: int, alpha: float, random: np.random.Generator) -> Rows:
    """Each class is shared out in proportions drawn from a Dirichlet distribution."""
    owners = np.empty(len(classes), np.intp)
    for members in groups(classes, 1):
        shares = random.dirichlet(np.full(devices, alpha))
        owners[members] = random.choice(devices, len(members), p=shares)
    fewest = min(FEWEST, len(classes) // devices)
    held = groups(owners, devices)
    wanted = np.repeat(np.arange(devices), [max(0, fewest - len(units)) for units in held])
    spare = np.concatenate([units[fewest:] for units in held])
    owners[random.choice(spare, len(wanted), replace=False)] = wanted
    return owners
