"""Tells a number whose last digits are missing, as when 1010.25 was written only up to 10."""

import re
import statistics
from collections.abc import Sequence

import numpy as np

FEWEST = 10  # cells that show how a column is written
RARE = 0.02  # short numbers that are commoner than this are the column's own
ALWAYS_RARE = 2  # short numbers, however few cells there are
SHORTEST = 3  # characters in a column's usual cell, for a cut to show
SAMPLE = 200  # cells that are looked at to see how a column is written


def cut_numbers(cells: list[str], among: Sequence[int] | None) -> list[int]:
    """The cells that were cut before their decimal mark, `among` those or else among all.

    That shows if the column always has a mark, or if the cell begins as the far larger numbers
    around it do. A cut after the mark costs only precision. In a column of whole numbers, a small
    one is a reading like any other, unless its row is short too.
    """
    if len(cells) < FEWEST or among == []:
        return []
    lengths = np.fromiter(map(len, cells), np.intp, len(cells))
    usual = np.median(lengths[lengths > 0]) if lengths.any() else 0
    short = np.flatnonzero((lengths > 0) & (lengths < usual)).tolist()
    if usual < SHORTEST or not (bare := [at for at in short if cells[at].strip(" -").isdigit()]):
        return []
    if len(bare) > max(ALWAYS_RARE, RARE * len(cells)):
        return []
    sample = [digits for cell in cells[:SAMPLE] if (digits := _digits(cell))[0]]
    if len(sample) < FEWEST - len(bare):
        return []
    if among is None and not any(behind for _, behind in sample):
        return []
    usual_before = statistics.median_low(before for before, _ in sample)
    # A writer that keeps the zero in 21.50 or 21.0 never writes a bare 21.
    keeps_zeros = any(re.search(r"[.,]\d*0\s*$", cell) for cell in cells[:SAMPLE])
    found = []
    for at in bare if among is None else set(bare).intersection(among):
        cell = cells[at].strip()
        around = [near.strip() for near in cells[max(at - 1, 0) : at + 2] if near is not cells[at]]
        begins_alike = any(near.startswith(cell) for near in around)
        is_smaller = all(_digits(near)[0] > _digits(cell)[0] for near in around if near)
        is_short = cell != "0" and _digits(cell)[0] < usual_before
        if is_short and (keeps_zeros or (begins_alike and is_smaller)):
            found.append(at)
    return found


def may_grow(cell: str, above: Sequence[str], is_live: bool) -> bool:
    """Whether a number that ends a file, with no line end after it, may lack digits."""
    if not re.fullmatch(r"[\d\s.,eE+-]+", cell):  # a time, or a number with its unit
        return cell[:1].isdigit() and len(cell) < min(map(len, filter(None, above)), default=0)
    usual = [digits for digits in map(_digits, above) if any(digits)]
    if usual and set(usual) == {(1, 0)}:
        return False  # single digits, such as labels
    if is_live or not usual:
        return is_live
    before, behind = _digits(cell)
    return behind < min(behind for _, behind in usual) or (
        not behind and before < statistics.median_low(before for before, _ in usual)
    )


def _digits(cell: str) -> tuple[int, int]:
    """The number of digits before the decimal mark, and the number of characters after it."""
    match = re.match(r"[\s+-]*(\d*)[.,]?([\deE+-]*)", cell)
    return (len(match[1]), len(match[2])) if match else (0, 0)
