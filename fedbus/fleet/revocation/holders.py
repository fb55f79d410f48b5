"""Tells devices and coordinators which revoked keys can no longer vouch for a key holder.

Each fleet folder publishes the revoked keys of its servers, coordinators and sites, as a retained
message that crosses the bridges. The broker's rules let a site write its own list only.
"""

from fedbus.fleet.machine import SimpleMachine, decode
from fedbus_broker.security.acl import revoked_holders
from fedbus_core.protocol.topics import Topics
from fedbus_core.protocol.wire import Message


class RevokedKeys(Message):
    """One fleet folder's list."""

    type = "revoked_keys"
    readable = True

    digests: tuple[str, ...]  # see `key_digest`


class RevokedHolders(SimpleMachine):
    """Listens to the lists, and forgets no key that has been on one."""

    def __init__(self, topics: Topics) -> None:
        super().__init__()
        self.by_site: dict[str, frozenset[str]] = {}
        self._topics = topics

    def on_connect(self) -> None:
        self.subscribe(revoked_holders(self._topics, "+"))

    def on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        site = topic.rpartition("/")[2]
        self.by_site[site] = self.by_site.get(site, frozenset()) | read_digests(payload)


def read_digests(payload: bytes) -> frozenset[str]:
    message = decode(payload, RevokedKeys)
    return frozenset(message.digests if message else ())
