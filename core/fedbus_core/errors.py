"""Errors that are meant for users."""


class FedbusError(Exception):
    """A mistake that the user can mend. The text names the cause and the cure in a line or two."""


class DeviceError(FedbusError):
    """A failure on a device. Only `kind` leaves it, since the text may quote its data."""

    def __init__(self, kind: str, text: str) -> None:
        super().__init__(text)
        self.kind = kind
