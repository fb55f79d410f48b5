"""What the user tells `fedbus init` about the data."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedbus_edge_client.data.cells.names import column_key


@dataclass(frozen=True, kw_only=True)
class InitOptions:
    """The options as they were typed. One that takes several columns has commas between them."""

    target: str | None = None
    features: str | None = None
    exclude: str | None = None
    columns: str | None = None
    missing: Sequence[str] = ()
    window: int | None = None
    horizon: int | None = None
    series: str | None = None
    time: str | None = None
    interval: float | None = None
    decimal: str | None = None
    encoding: str | None = None
    table: str | None = None


def split_names(text: str | None, known: Sequence[str] = ()) -> list[str]:
    """Splits at commas, but not inside a known name such as `RH, %`."""
    keys, parts, names = set(map(column_key, known)), (text or "").split(","), []
    while parts:
        ends = range(min(len(parts), 8), 1, -1)
        end = next((n for n in ends if column_key(",".join(parts[:n])) in keys), 1)
        names.append(",".join(parts[:end]).strip())
        del parts[:end]
    return list(filter(None, names))
