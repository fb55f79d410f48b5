"""A kit: a folder with all that one member needs to reach its fleet."""

import fcntl
import os
from collections.abc import Sequence
from pathlib import Path
from random import SystemRandom
from typing import Annotated, BinaryIO, Self

from pydantic import Field

from fedbus.fleet.versioned_toml import read_versioned, versioned_text
from fedbus_broker.security.acl import MemberRole
from fedbus_broker.security.mosquitto_config import CA, CERT, KEY
from fedbus_core.errors import FedbusError
from fedbus_core.values import Id, Value

SETTINGS = "kit.toml"
HUB_CHAIN = "hub.pem"  # in a site's kits: the certificates from its authority up to the hub's


class Kit(Value):
    """The settings in a kit's kit.toml, and the paths of its key and certificates."""

    folder: Path = Field(exclude=True)
    role: MemberRole
    id: Id
    fleet: Id
    topic_prefix: str
    site: Id
    broker: str
    coordinates: bool = False
    seats: Annotated[int, Field(ge=1, le=1000)] = 1
    secure_only: bool = False  # the device takes part in secure jobs only

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """From the kit's folder, or its kit.toml."""
        path = Path(path).expanduser().absolute()
        file = (
            path if path.suffix.lower() == ".toml" and not os.path.isdir(path) else path / SETTINGS
        )
        try:
            file.stat()
        except OSError as error:
            raise FedbusError(
                f"Cannot read the kit {path}: {error.strerror}. Give --kit a folder that "
                f"`fedbus fleet` has written under kits/. It holds a {SETTINGS}."
            ) from None
        return read_versioned(cls, file, cure="Copy the kit again.", folder=file.parent)

    def files(self, ca: str, key: str, certificates: Sequence[str]) -> dict[str, str]:
        """The text of each file."""
        return {CA: ca, KEY: key, **certificate_files(certificates), SETTINGS: self.text()}

    def text(self) -> str:
        return versioned_text(self.model_dump(exclude_defaults=True))

    @property
    def ca(self) -> Path:
        return self.folder / CA

    @property
    def key(self) -> Path:
        return self.folder / KEY

    def certificate(self, seat: int = 1) -> Path:
        return self.folder / _certificate_name(seat)

    def read_file(self, name: str) -> str:
        try:
            return (self.folder / name).read_text("utf-8", "replace")
        except OSError as error:
            raise _incomplete(error) from None

    def require(self, *roles: MemberRole) -> None:
        if self.role not in roles:
            raise FedbusError(
                f"This needs a kit for the role {' or '.join(roles)}, and {self.folder} is for "
                f"the role {self.role}. Give another --kit."
            )

    def take_seat(self) -> tuple[int, BinaryIO]:
        """Locks a seat that no other program on this machine uses. Closing the file frees it."""
        # Seat 1 is tried last, since other MQTT tools use its cert.pem without taking the lock.
        for seat in [*SystemRandom().sample(range(2, self.seats + 1), self.seats - 1), 1]:
            try:
                file = self.certificate(seat).open("rb")
            except OSError as error:
                raise _incomplete(error) from None
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
            else:
                return seat, file
        raise FedbusError(
            f"{self.seats} commands are already using the kit {self.folder}. "
            "End one, or make another kit with `fedbus fleet add`."
        )


def certificate_files(certificates: Sequence[str]) -> dict[str, str]:
    """The text of each seat's file."""
    return {_certificate_name(seat): pem for seat, pem in enumerate(certificates, 1)}


def _incomplete(error: OSError) -> FedbusError:
    return FedbusError(f"Cannot read {error.filename}: {error.strerror}. Copy the whole kit.")


def _certificate_name(seat: int) -> str:
    return CERT if seat == 1 else f"cert-{seat}.pem"
