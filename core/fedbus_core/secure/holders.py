"""The three daemons that hold a secure job's keys. No one of them can unmask, and any two can."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

from pydantic import Field

from fedbus_core import limits
from fedbus_core.errors import FedbusError
from fedbus_core.protocol.topics import Peer
from fedbus_core.values import Id, Value

HOLDERS = 3
NEEDED = 2


class Holder(Value):
    """A key holder. A daemon with an emptied state folder has a new key, and so is another."""

    role: Literal["server", "coordinator"]
    id: Id
    key: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]  # its public X25519 key

    @property
    def peer(self) -> Peer:
        return Peer(self.role, self.id)

    @property
    def name(self) -> str:
        return self.peer.name


class VouchedHolder(Holder):
    """A key holder, with the evidence from its kit that the key is its own. Without a kit, none."""

    site: Id | None = None  # whose own authority has certified it, if not the hub's
    proof: Annotated[bytes, Field(max_length=8 * limits.KIB)] = b""

    def without_proof(self) -> Holder:
        return Holder(role=self.role, id=self.id, key=self.key)


Vouch = Callable[[Holder], VouchedHolder | None]  # None if the kit cannot
IsRevoked = Callable[[VouchedHolder], bool]
CheckHolders = Callable[[Sequence[VouchedHolder]], None]  # raises `DeviceError`


class TooFewHolders(FedbusError):
    """A fleet that cannot run a secure job."""

    def __init__(self, found: Sequence[Holder]) -> None:
        names, more = ", ".join(holder.name for holder in found), HOLDERS - len(found)
        super().__init__(
            f"A secure job needs {HOLDERS} key holders, and this fleet has {len(found)}"
            f"{f': {names}' if names else ''}. Start {more} more, each with `fedbus server` or "
            "`fedbus coordinator`, a state folder and, best of all, a machine of its own. A "
            "coordinator inside a server does not count, and a site's servers count as one."
        )
