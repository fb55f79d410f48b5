"""A daemon's kit vouches for its key as a key holder, and a device's kit checks that.

The daemon signs the holder's key with the kit's key, and adds the certificates that lead from its
own to the hub's authority. Each is signed by the next:

    at the hub   ID@server or ID@coordinator, then the hub's authority
    at a site    ID@server, the site's authority, SITE@site (its bridge), then the hub's authority

No date is checked, since a device's clock may be wrong, and a job may outlast a certificate.
Revoked keys are known from the lists of `fedbus.fleet.revocation.holders`.

The functions import `certificates` themselves, so that an agent loads `cryptography` only for a
secure job.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated

import structlog
from pydantic import Field, ValidationError

from fedbus.fleet.kit import HUB_CHAIN, Kit
from fedbus.fleet.settings import HUB
from fedbus_broker.security.acl import site_servers, user_name
from fedbus_broker.security.mosquitto_config import CA, CERT, KEY
from fedbus_core.errors import DeviceError, FedbusError
from fedbus_core.secure.holders import HOLDERS, Holder, VouchedHolder
from fedbus_core.values import Value

log = structlog.get_logger()

RevokedBySite = Mapping[str, Collection[str]]  # the digests of keys


class Proof(Value):
    """What `VouchedHolder.proof` holds, as JSON."""

    chain: tuple[str, ...]  # from the daemon's own certificate up, without the hub's authority
    signature: Annotated[str, Field(pattern="^([0-9a-f]{2})+$")]  # of `statement`


def statement(fleet: str, holder: Holder) -> bytes:
    """What a daemon signs. Nothing else that its key signs, as in TLS, begins like this."""
    return "\n".join(["fedbus key holder 1", fleet, holder.role, holder.id, holder.key]).encode()


def vouch(kit: Kit, holder: Holder) -> VouchedHolder | None:
    """If the kit cannot vouch, logs why and returns None: the daemon is then no key holder."""
    try:
        *links, _ = _chain_to_hub(kit)
        chain = (*_certificates(kit, CERT), *links)
        signature = _sign(kit, statement(kit.fleet, holder))
    except FedbusError as error:
        log.warning("cannot be a key holder of secure jobs", cause=str(error))
        return None
    return VouchedHolder(
        role=holder.role,
        id=holder.id,
        key=holder.key,
        site=None if kit.site == HUB else kit.site,
        proof=Proof(chain=chain, signature=signature.hex()).model_dump_json().encode(),
    )


def check_holders(kit: Kit, revoked: RevokedBySite, holders: Sequence[VouchedHolder]) -> None:
    """Raises `DeviceError` unless the fleet vouches for each holder, and no machine has two."""
    try:
        hub = _chain_to_hub(kit)[-1]
    except FedbusError as error:
        raise _unknown(f"This device cannot check the job's key holders. {error}") from None
    for holder in holders:
        if not _is_vouched(holder, kit.fleet, hub):
            raise _unknown(
                f"No certificate of this fleet vouches for the key of {holder.name}, a key holder "
                "of the job. Start that daemon with its kit from this fleet, and submit again."
            )
        if is_revoked(kit, revoked, holder):
            raise _unknown(
                f"The job's key holder {holder.name} has been revoked. Stop the job, and go on "
                "with `fedbus submit --from`."
            )
    ids, keys = {holder.id for holder in holders}, {holder.key for holder in holders}
    if not len(holders) == len(ids) == len(keys) == HOLDERS:
        raise _unknown(
            f"The job's key holders are not {HOLDERS} members with a key each. Give each daemon "
            "its own kit and state folder, and submit again."
        )
    sites = [holder.site for holder in holders if holder.site]
    if len(set(sites)) < len(sites):
        raise _unknown(
            "Two of the job's key holders are at one site, whose machine could pose as both. "
            "Start another server or coordinator elsewhere, and submit again."
        )


def is_revoked(kit: Kit, revoked: RevokedBySite, holder: VouchedHolder) -> bool:
    """Whether the holder's own folder has revoked its kit, or the hub has revoked its site."""
    from fedbus_broker.security.certificates import key_digest, read_chain

    try:
        chain = read_chain([*Proof.model_validate_json(holder.proof).chain, _chain_to_hub(kit)[-1]])
    except (ValidationError, FedbusError):
        return False  # such a holder is not vouched for in the first place
    digests = {*revoked.get(HUB, ()), *revoked.get(holder.site or HUB, ())}
    return any(key_digest(link.public_key) in digests for link in chain or ())


def hub_fingerprint(kit: Kit) -> str | None:
    """A short name for the hub's authority. None if the kit does not say which that is."""
    from fedbus_broker.security.certificates import split_chain

    try:
        chain = split_chain(_chain_to_hub(kit)[-1])
    except FedbusError:
        return None
    return hashlib.sha256(chain[0].encode()).hexdigest()[:8] if chain else None


def _is_vouched(holder: VouchedHolder, fleet: str, hub: str) -> bool:
    from fedbus_broker.security.certificates import is_signed, read_chain

    try:
        proof = Proof.model_validate_json(holder.proof)
    except ValidationError:
        return False
    match read_chain([*proof.chain, hub]):
        case [own] if holder.site is None:
            pass
        case [own, _, bridge] if holder.site and bridge.user == user_name("site", holder.site):
            # A site's machine can sign any name, but it speaks for its own servers only.
            if holder.role != "server" or holder.id not in site_servers(holder.site):
                return False
        case _:
            return False
    return own.user == user_name(holder.role, holder.id) and is_signed(
        own.public_key, statement(fleet, holder), bytes.fromhex(proof.signature)
    )


def _chain_to_hub(kit: Kit) -> list[str]:
    """The certificates from that of the kit's authority to that of the hub's, which is the last."""
    from fedbus_broker.security.certificates import read_chain

    if kit.site == HUB:
        return [kit.read_file(CA)]
    chain = _certificates(kit, HUB_CHAIN) if (kit.folder / HUB_CHAIN).exists() else []
    match read_chain([kit.read_file(CA), *chain]):
        case [_, _, bridge] if bridge.user == user_name("site", kit.site):
            return chain
    raise FedbusError(
        f"The kit {kit.folder} lacks the {HUB_CHAIN} of the site {kit.site}. `fedbus fleet serve` "
        "writes it in the site's fleet folder. Copy it into the kit, and restart."
    )


def _sign(kit: Kit, message: bytes) -> bytes:
    from fedbus_broker.security.certificates import MALFORMED, sign

    try:
        return sign(kit.read_file(KEY), message)
    except MALFORMED:
        raise FedbusError(f"{kit.key} is damaged. Copy the kit again.") from None


def _certificates(kit: Kit, name: str) -> list[str]:
    from fedbus_broker.security.certificates import split_chain

    return split_chain(kit.read_file(name))


def _unknown(text: str) -> DeviceError:
    return DeviceError("unknown_holder", text)
