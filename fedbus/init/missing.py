"""Finds the codes that stand for no reading, and the columns in which they do."""

import math

import numpy as np

from fedbus.init.spread import Values
from fedbus_edge_client.data.cells.names import quoted
from fedbus_edge_client.data.out_of_scale import CODES

Codes = list[float | str]
APART = 4  # deviations of the other values, between them and an error code


def find_missing(
    numbers: dict[str, Values], names: list[str], given: Codes, notes: list[str]
) -> Codes | dict[str, Codes]:
    """The job's `missing`: one list, or a table if one column's code could be another's reading.

    `numbers` has the columns of numbers among `names`. The `given` codes hold for all columns.
    """
    own = {name: _error_codes(values) for name, values in numbers.items()}
    found: list[float] = []
    for name, codes in own.items():
        for code in [code for code in codes if code not in found]:
            found.append(code)
            notes.append(
                f"{code:g} lies far from the rest of {quoted(name)}, so it is taken as a "
                "code for no reading. If it is a reading, take it out of missing in the job."
            )
    table = {name: [*given] for name in names}
    for name, values in numbers.items():
        others = values[~np.isin(values, np.array(found, np.float32))]
        table[name] += [c for c in found if c in own[name] or not _could_be_reading(c, others)]
    if all(len(table[name]) == len(given) + len(found) for name in numbers):
        return [*given, *found]
    return {name: codes for name, codes in table.items() if codes}


def _could_be_reading(code: float, others: Values) -> bool:
    if not len(others) or code < 0 <= others.min():
        return False
    reach = APART * others.std()
    return bool(others.min() - reach <= code <= others.max() + reach)


def _error_codes(values: Values) -> list[float]:
    """Round values at a column's ends that lie far from all the others, such as -200 or 9999."""
    distinct, counts = np.unique(values, return_counts=True)
    codes: list[float] = []
    while len(distinct) > 8:
        for end, rest in (0, slice(1, None)), (-1, slice(None, -1)):
            code, others = float(str(distinct[end])), distinct[rest].astype(np.float64)
            mean = np.average(others, weights=counts[rest])
            deviation = math.sqrt(np.average((others - mean) ** 2, weights=counts[rest]))
            is_round = code in CODES or (code < 0 and code % 100 == 0 and counts[end] > 1)
            is_apart = abs(code - others[end]) > APART * deviation
            # Among readings that are never negative, a common negative number stands out too.
            is_lone_negative = others[0] >= 0 > code and counts[end] > 2 * np.median(counts)
            if is_round and (is_apart or is_lone_negative):
                codes.append(code)
                distinct, counts = distinct[rest], counts[rest]
                break
        else:
            break
    return codes
