"""Tells a file's decimal mark from its own numbers."""

from collections import Counter
from collections.abc import Sequence

from fedbus_core.errors import DeviceError
from fedbus_edge_client.data.cells.names import quoted
from fedbus_edge_client.data.cells.numbers import Cells, as_list, readings, split_unit
from fedbus_edge_client.data.formats.columns import ColumnFile


def decimal_mark(file: ColumnFile, columns: Sequence[int]) -> str:
    """Decides between "." and "," by the first numbers that are valid with only one of them."""
    usual, doubt, votes = "," if file.separator == ";" else ".", None, Counter[str]()
    for chunk in file.glance(columns):
        pairs = zip(columns, chunk.columns, strict=True)
        marked = {at: cells for at, cells in pairs if _has_mark(cells)}
        for line, *cells in zip(chunk.lines, *marked.values(), strict=True) if marked else ():
            for at, cell in zip(marked, cells, strict=True):
                if isinstance(cell, str) and ("." in cell or "," in cell):
                    marks = list(readings(split_unit(cell)[0]))
                    if len(marks) == 1:
                        votes[marks[0]] += 1
                    elif marks and usual not in cell:
                        doubt = doubt or f"{file.place(line, at)}: {quoted(cell)}"
                    elif marks and file.separator == "," and not doubt:
                        votes[usual] += 1
            if max(votes.values(), default=0) >= 3:  # one may be a damaged cell
                return max(votes, key=votes.__getitem__)
    if doubt and not votes:
        raise DeviceError(
            "ambiguous_number",
            f"{doubt} may hold a decimal mark or a thousands separator. Give `fedbus init` the "
            'option --decimal, or set decimal = "." or "," under [data].',
        )
    return max(votes, key=votes.__getitem__, default=usual)


def _has_mark(cells: Cells) -> bool:
    """Whether any cell is text with a "." or a ",". A file that has none is read to its end."""
    cells = as_list(cells)
    if str not in (types := set(map(type, cells))):
        return False
    text = "".join(cells if len(types) == 1 else [own for own in cells if isinstance(own, str)])
    return "." in text or "," in text
