"""What each check of `fedbus doctor` gives. A fault names a cause and a cure."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """The result of one check: one line of `fedbus doctor`."""

    check: str
    verdict: Literal["ok", "warning", "fault"]
    text: str
