"""The form that kit.toml and fleet.toml share: a format number, then a value's fields."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from fedbus.toml_file import read_toml
from fedbus_core.errors import FedbusError
from fedbus_core.values import Value

T = TypeVar("T", bound=Value)


def read_versioned(kind: type[T], file: Path, format: int, *, cure: str, **extra: Any) -> T:
    """`cure` tells the user what to do about a wrong field. `extra` are fields not in the file."""
    fields = read_toml(file)
    if fields.get("format") != format:
        raise FedbusError(
            f"{file} has format {fields.get('format')!r}, and this release reads format {format}. "
            "Give one that `fedbus fleet` wrote, or install a newer Fedbus."
        )
    try:
        return kind.model_validate(fields | extra)
    except ValidationError as error:
        fault = error.errors()[0]
        raise FedbusError(f"{file}: {fault['loc'][0]}: {fault['msg'].lower()}. {cure}") from None
