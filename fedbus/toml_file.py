"""Reads TOML files, explaining common typing mistakes, and writes simple ones."""

import io
import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedbus_core.errors import FedbusError
from fedbus_core.limits import MIB

TOML_BYTES = 4 * MIB
# Patterns of common mistakes in a line, and the advice for each.
MISTAKES = {
    "[\u2018\u2019\u201c\u201d\u201e]": 'Use straight quotes (").',
    "[\u00a0\u200b\ufeff]": "It holds an invisible character; type it again.",
    r'".*\\': "Write paths with / or in single quotes.",
    r"=\s*-?\d+,\d": "Write numbers with a decimal point and no commas.",
    r"=\s*-?\.\d": "Write a digit before the decimal point.",
    r"=\s*(True|False|TRUE|FALSE)\b": "Write true or false in lower case.",
    r"=\s*(?!true|false)[^\W\d]": "Put text in quotes.",
    "^```": "Remove the line.",
    r"^\s*(;|//)": "Begin a comment with #.",
    r"^[^=]*:": "Write key = value.",
}


def toml_text(fields: Mapping[str, Any], table: str = "") -> str:
    """A line for each field, under `[table]` if one is named.

    The keys must be plain words, and the values text, numbers, booleans, or lists or tables.
    """
    lines = ["", f"[{table}]"] if table and fields else []
    lines += [f"{key} = {_toml_value(value)}" for key, value in fields.items()]
    # JSON writes such values as TOML does, except that TOML also wants DEL escaped.
    return "".join(f"{line}\n" for line in lines).replace("\x7f", r"\u007f")


def _toml_value(value: Any) -> str:
    if not isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False)
    pairs = (f"{_toml_value(key)} = {_toml_value(inner)}" for key, inner in value.items())
    return f"{{ {', '.join(pairs)} }}"


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(TOML_BYTES + 1)
    except OSError as error:
        raise FedbusError(f"Cannot read {path}: {error.strerror}. Name a TOML file.") from None
    if len(raw) > TOML_BYTES:
        raise FedbusError(f"{path} is over {TOML_BYTES // MIB} MiB. Name a TOML file.")
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise FedbusError(f"{path} is not UTF-8 text. Save it as TOML in UTF-8.") from None
    except RecursionError:
        raise FedbusError(f"{path} nests lists or tables too deeply. Flatten them.") from None
    except ValueError as error:
        raise FedbusError(
            f"{path} is not valid TOML: {error}.{_advice(text, str(error))}"
        ) from None


def _advice(text: str, error: str) -> str:
    at = re.search(r"at line (\d+)", error)
    line = (text.split("\n")[int(at[1]) - 1] if at else text.rstrip().split("\n")[-1]).strip()[:80]
    if "twice" in error or "overwrite" in error:
        return f"\n{line!r} repeats an earlier line. Keep one of them."
    cures = (cure for pattern, cure in MISTAKES.items() if re.search(pattern, line))
    return f"\n{next(cures, 'Check the quotes and brackets.')} The line reads {line!r}."
