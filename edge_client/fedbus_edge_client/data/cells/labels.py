"""Cells that hold labels: a class, or a category."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_edge_client.data.cells.names import NAME_ENCODING, UNREADABLE, could_be, folded, listed
from fedbus_edge_client.data.cells.numbers import GROUPERS, NO_LABEL, Cells, as_list, as_text

UNKNOWN = -1.0  # the place of a label that is not listed
REMEMBERED = 10_000  # spellings
_SYNONYMS = {"false": "0", "true": "1", "0": "false", "1": "true"}


def label_key(label: str) -> str:
    """The same for all spellings of a label: `OK`, `ok` and `Ok.`, or `1`, `01` and `1.0`."""
    text = folded(label)
    text = text.removesuffix(".") or text
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{GROUPERS}]\d{{3}})+", text):
        text = re.sub(f"[{GROUPERS}]", "", text)
    if whole := re.fullmatch(r"([+-]?\d{1,18})(,0{1,2}|\.0+)?", text):
        return str(int(whole[1]))
    if re.fullmatch(r"[+-]?\d[.,]\d+e\+0\d", text):  # as numpy.savetxt writes labels
        value = float(text.replace(",", "."))
        return str(int(value)) if value.is_integer() else text
    return text


def empty_keys(missing: Iterable[float | str]) -> frozenset[str]:
    """The `label_key` of each cell that holds no label: the usual ones, and the job's `missing`."""
    return NO_LABEL | {label_key(str(code)) for code in missing}


class Labels(dict[Any, float]):
    """Maps a label, in any spelling, to its place among the classes, and an empty cell to NaN."""

    def __init__(self, classes: Sequence[str], missing: Iterable[float | str] = ()) -> None:
        super().__init__({label: float(place) for place, label in enumerate(classes)})
        self.classes = classes
        self._places: dict[str, float] = {}
        for place, key in enumerate(map(label_key, classes)):
            self._places[key] = UNKNOWN if key in self._places else place
        self._empty = empty_keys(missing)

    def __missing__(self, cell: Any) -> float:
        label = as_text(cell).strip()
        if label in self:
            place = self[label]
        elif (key := label_key(label)) in self._places:
            place = self._places[key]
        elif key in self._empty:
            place = math.nan
        else:
            alike = [at for at, own in enumerate(self.classes) if could_be(own, label)]
            synonym = self._places.get(_SYNONYMS.get(key, key), UNKNOWN)
            place = alike[0] if len(alike) == 1 else synonym
        if len(self) < REMEMBERED:
            self[cell] = place
        return place

    def read(self, cells: Cells) -> tuple[NDArray[np.float64], list[int]]:
        """Each cell's place, and the cells that hold an unknown label. Those are NaN."""
        places = np.fromiter(map(self.__getitem__, as_list(cells)), np.float64, len(cells))
        unknown = np.flatnonzero(places == UNKNOWN)
        places[unknown] = math.nan
        return places, unknown.tolist()

    def complaint(self, cell: str) -> str:
        cure = 'List every label under [data], or set loss = "mse" to predict a quantity.'
        return f"is none of {listed(self.classes)}. {NAME_ENCODING if UNREADABLE in cell else cure}"

    def begins_another(self, label: str) -> bool:
        key = label_key(label)
        return any(other != key and other.startswith(key) for other in self._places)
