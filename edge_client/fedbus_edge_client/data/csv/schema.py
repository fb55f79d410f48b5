"""What a CSV file's columns and labels are, for a job that does not say."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice

from fedbus_core.errors import DeviceError
from fedbus_edge_client.data.csv.cells import (
    NO_LABEL,
    NO_NUMBER,
    folded,
    label_key,
    quoted,
    readings,
)
from fedbus_edge_client.data.csv.file import SAVE_AS_UTF8, UNREADABLE, CsvFile, column_key

SAMPLE_CELLS = 20_000
MAX_CLASSES = 1000
TIME_NAME = re.compile(r"(time|date|datetime|ts|millis|(.* )?time ?stamp)( ?\(.*\)| [mun]?s| utc)?")
ID_NAME = re.compile(r"|(.* )?(id|uuid)|index|row|unnamed: \d+|device|subject|user|serial")
TIME = re.compile(r"\s*(\d+[-/.]\d+[-/.]\d+|\d+:\d\d)")
UNIX_TIME = re.compile(r"\s*[12]\d{9}(\d{3})*([.,]\d*)?\s*")


def find_features(file: CsvFile, target: str | None) -> tuple[list[str], dict[str, str]]:
    """The columns that hold measurements, and for each of the others what it holds instead."""
    skip = file.columns([target] if target else [])
    features, others = [], {}
    sample = [cells for _, cells in islice(file.rows(), SAMPLE_CELLS // (len(file.names) + 1) + 20)]
    for at, name in enumerate(file.names):
        if at in skip:
            continue
        key, cells = column_key(name), _filled(row[at] for row in sample)
        if not cells and name:  # a sensor that started late
            cells = _filled(row[at] for _, row in file.rows())
        if not cells:
            others[name] = "nothing"
        elif TIME_NAME.fullmatch(key) or all(
            UNIX_TIME.fullmatch(cell) or TIME.match(cell) for cell in cells
        ):
            others[name] = "times"
        elif ID_NAME.fullmatch(key):
            others[name] = "ids"
        # A column with a few stray words still counts as numbers, so the reader reports them.
        elif 2 * sum(bool(readings(cell)) for cell in cells) < len(cells):
            others[name] = "text"
        elif UNREADABLE in name:
            raise DeviceError("bad_file", f"{file.place(file.header_line, at)}: {SAVE_AS_UTF8}")
        else:
            features.append(name)
    if not features:
        raise DeviceError(
            "no_data",
            f"{file.path} has no column of numbers to learn from. "
            "It needs a line of column names, and rows of measurements below it.",
        )
    file.columns(features)  # refuses a name that stands twice
    return features, others


def _filled(cells: Iterable[str]) -> list[str]:
    return list(islice((cell for cell in cells if folded(cell) not in NO_NUMBER), 100))


def count_labels(files: Iterable[CsvFile], target: str) -> dict[str, int] | None:
    """The number of rows for each label, sorted by label. None if the target is a quantity.

    Spellings of one label are counted together, under the commonest.
    """
    counts: Counter[str] = Counter()
    for file in files:
        (at,) = file.columns([target])
        label, own = "", Counter[str]()
        for line, cells in file.rows():
            own[label := cells[at]] += 1
            if UNREADABLE in label and own[label] > 1:
                raise DeviceError("bad_file", f"{file.place(line, at)}: {SAVE_AS_UTF8}")
            if len(own) > MAX_CLASSES:
                if 2 * sum(bool(readings(cell)) for cell in own) > len(own):
                    return None
                raise DeviceError(
                    "too_many_labels",
                    f"{file.path} has over {MAX_CLASSES} different labels in column "
                    f"{quoted(target)}. Check that it is the column to predict.",
                )
        if own[label] == 1 and _is_cut_short(file, label, own):
            del own[label]
        counts += own
    spellings: dict[str, list[str]] = {}
    for label, _ in counts.most_common():
        spellings.setdefault(label_key(label), []).append(label)
    keys = sorted(spellings.keys() - NO_LABEL, key=natural_order)
    numbers = [key for key in keys if readings(key)]
    if 2 * len(numbers) > len(keys) and any("." in key or "," in key for key in numbers):
        return None
    names = [key if is_integer(key) else spellings[key][0].strip() for key in keys]
    rows = [sum(counts[label] for label in spellings[key]) for key in keys]
    return dict(zip(names, rows, strict=True))


def _is_cut_short(file: CsvFile, last: str, labels: Iterable[str]) -> bool:
    """Whether the last label is the beginning of another, on a line that is still being written."""
    stem = last.rstrip(UNREADABLE)
    begins_another = any(label != last and label.startswith(stem) for label in labels)
    return begins_another and not file.ends_its_last_line()


def is_integer(label: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,18}", label) is not None


def natural_order(name: str) -> list[tuple[str, int]]:
    """A sort key under which `x2` comes before `x10`, and `-2` before `-1`."""
    if is_integer(name):
        return [("", int(name))]
    parts = re.findall(r"([^0-9]*)([0-9]{0,18})", folded(name))
    return [(text, int(digits or -1)) for text, digits in parts]
