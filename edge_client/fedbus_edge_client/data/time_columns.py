"""Reads the job's `time` from a file: one column, or those of the date and the time of day."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from fedbus_edge_client.data.cells.names import quoted
from fedbus_edge_client.data.cells.numbers import Cells, MixedUnits, Numbers, as_text
from fedbus_edge_client.data.cells.times import COMPLAINT, Times
from fedbus_edge_client.data.formats.columns import ColumnFile


class TimeColumns:
    """The times in the columns at `places`. `find_mark` gives the file's decimal mark."""

    def __init__(
        self, file: ColumnFile, places: Sequence[int], find_mark: Callable[[], str]
    ) -> None:
        self._file, self._places, self._times = file, places, Times(Numbers(find_mark))
        self.complaint = ""  # for a file in which most cells hold no time

    def add(self, columns: Sequence[Cells], first_line: int) -> None:
        cells = columns[0]
        if len(columns) > 1:
            cells = [" ".join(map(as_text, row)) for row in zip(*columns, strict=True)]
        try:
            self._times.add(cells)
        except MixedUnits as units:
            raise units.error(self._file.path, self._file.names[self._places[0]]) from None
        if not self.complaint:
            where = self._file.place(first_line, self._places[0])
            self.complaint = f"{where}: {quoted(as_text(cells[0]))}, or what follows, {COMPLAINT}"

    def seconds(self) -> NDArray[np.float64]:
        return self._times.seconds()
