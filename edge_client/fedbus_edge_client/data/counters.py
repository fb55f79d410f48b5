"""Tells clocks, counters, totals and the numbers of machines from measurements, by their values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

MOSTLY = 0.8  # the share of steps that makes a pattern, in spite of lost and repeated rows
FEWEST_ROWS = 10  # that show a pattern
MANY_MOVES = 20  # in one direction. Fewer may come from a setting, or a coarse sensor warming up
RESETS = 0.02  # the share of a total's moves that may go the other way
MOST_IN_TURNS = 10  # machines whose totals are told apart where their rows alternate
STEP_JITTER = 0.25  # of a clock's usual step, as rounding leaves it
SERIAL_DATES = 30_000, 60_000  # a spreadsheet's days since 1900, for the years 1982 to 2064
SWITCH = [0, 1]  # the values of something that is off or on
FEW_MACHINES = 12
MOST_LEVELS = 7  # of a setting, such as a gear, that may be gone through in order
UNEVEN_ROWS = 4  # one machine may have this many times the rows of another


def rising_share(values: Values, lag: int = 1) -> float:
    """The share of the changes, from each row to the one `lag` rows later, that go up."""
    moves = _moves(values, lag)
    return float(np.mean(moves > 0)) if len(moves) else 0.5


def runs_one_way(values: Values) -> bool:
    """Whether it moves often, and never falls (or never rises) but for a few resets."""
    for lag in range(1, min(MOST_IN_TURNS, len(values) // FEWEST_ROWS) + 1):
        moves_often = len(_moves(values, lag)) >= lag * min(MANY_MOVES, MOSTLY * len(values))
        if moves_often and not RESETS < rising_share(values, lag) < 1 - RESETS:
            return True
    return False


def is_mostly_in_order(values: Values) -> bool:
    return not 1 - MOSTLY < rising_share(values) < MOSTLY


def counts_rows(values: Values) -> bool:
    """Whether most rows add the same amount, however often the count begins again."""
    if len(values) < FEWEST_ROWS or len(np.unique(values)) < 3:
        return False
    steps = np.diff(values)
    usual = np.median(steps)  # 0 in a column that rests most of the time, such as a count of alarms
    return bool(usual and np.mean(steps == usual) >= MOSTLY)


def is_clock(values: Values) -> bool:
    """For values that run one way: whether they are serial dates, or rise by an even fraction."""
    moves = _moves(values)
    step = float(np.median(moves))
    is_even = np.mean(np.abs(moves - step) <= STEP_JITTER * abs(step)) >= MOSTLY
    are_dates = SERIAL_DATES[0] < values.min() and values.max() < SERIAL_DATES[1]
    return bool(is_even and ((are_dates and abs(step) <= 1) or (step > 0 and step % 1)))


def come_in_turns(values: NDArray[Any]) -> bool:
    """Whether a few values follow each other in the same order, again and again."""
    count = len(np.unique(values))
    if count < 2 or len(values) < max(FEWEST_ROWS, 4 * count):
        return False
    return bool(
        np.mean(values[count:] == values[:-count]) >= MOSTLY
        and np.mean(values[1:] != values[:-1]) >= MOSTLY
    )


def come_in_blocks(values: NDArray[Any]) -> bool:
    """Whether all rows of each value stand together."""
    return int((values[1:] != values[:-1]).sum()) == len(np.unique(values)) - 1


def are_ids(values: Values) -> bool:
    """Whether whole numbers show by themselves that they number rows or machines."""
    distinct = np.unique(values)
    if len(values) < FEWEST_ROWS:
        return False
    if len(distinct) == len(values):
        return _are_consecutive(distinct)  # a counter whose rows were shuffled
    if come_in_turns(values):  # two values in turns may also be something that is switched
        return len(distinct) > 2 or np.array_equal(distinct, [1, 2])
    is_numbered = distinct[0] % 100 in (0, 1)  # from 1, or from 101 or so
    return bool(is_numbered and len(distinct) > MOST_LEVELS and (_moves(values) == 1).all())


def could_be_ids(values: Values) -> bool:
    """Whether whole numbers bear out a name such as `sensor`, which a reading may have too."""
    distinct, rows = np.unique(values, return_counts=True)
    if come_in_blocks(values) or come_in_turns(values):
        return True
    if len(distinct) <= FEW_MACHINES:
        return not np.array_equal(distinct, SWITCH)
    is_numbered = distinct[0] == 1 and _are_consecutive(distinct)
    return is_numbered and bool(rows.max() <= UNEVEN_ROWS * rows.min())


def _moves(values: Values, lag: int = 1) -> Values:
    steps = values[lag:] - values[:-lag]
    return np.asarray(steps[steps != 0])


def _are_consecutive(distinct: Values) -> bool:
    return bool((np.diff(distinct) == 1).all())
