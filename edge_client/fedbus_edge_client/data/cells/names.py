"""Compares names and labels as people spell them, and quotes them in messages."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

UNREADABLE = "\N{REPLACEMENT CHARACTER}"
NAME_ENCODING = 'The file is not UTF-8 text. Name its encoding, such as "cp1252".'
# What a logger adds to a column's name, and so differs among devices: its serial number or zone.
_OWN_MARK = re.compile(r"\s*\([^()]*\b(S/N|SN:|serial)[^()]*\)$|,? GMT ?[+-]\d\d:\d\d$", re.I)


def folded(text: str) -> str:
    """The text with case, spacing and Unicode forms normalised, for comparing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def shared_name(name: str) -> str:
    """`RH, %` for `RH, % (LGR S/N: 1001)`."""
    return _OWN_MARK.sub("", name) if len(name) < 256 else name


def column_key(name: str) -> str:
    """The same for `Oil Temp`, `oil_temp` and ` OIL-TEMP`."""
    name = folded(shared_name(name.strip())).removeprefix("#").strip()
    return re.sub(r"(?<=[^\W_])[ _-]+(?=[^\W_])", " ", name)


def could_be(one: str, other: str) -> bool:
    """Whether two texts are the same, but for letters that could not be decoded in one."""
    if UNREADABLE not in one + other:
        return False
    first, second = (text.strip().encode("ascii", "replace").lower() for text in (one, other))
    return first == second and bool(first.strip(b"?"))


def in_full(text: str, others: Iterable[str]) -> str:
    """For a text with letters that could not be decoded, the one other that it could be."""
    if UNREADABLE not in text:
        return text
    alike = {folded(own): own for own in others if UNREADABLE not in own and could_be(text, own)}
    return alike.popitem()[1] if len(alike) == 1 else text


def is_integer(label: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,18}", label) is not None


def natural_order(name: str) -> list[tuple[str, int]]:
    """A sort key under which `x2` comes before `x10`, and `-2` before `-1`."""
    if is_integer(name):
        return [("", int(name))]
    parts = re.findall(r"([^0-9]*)([0-9]{0,18})", folded(name))
    return [(text, int(digits or -1)) for text, digits in parts]


def quoted(text: str) -> str:
    """For a message: short, on one line, and with no control characters."""
    return repr(text if len(text) <= 40 else text[:40] + "...")


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names[:12])) + (", ..." if len(names) > 12 else "")
