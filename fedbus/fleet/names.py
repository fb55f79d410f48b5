"""Which names a new member may have, so that no two members of a fleet share one."""

from fedbus.fleet.members_db import MemberEntry, MembersDb
from fedbus.fleet.settings import HUB
from fedbus_broker.security import acl
from fedbus_broker.security.acl import MemberRole
from fedbus_core.errors import FedbusError
from fedbus_core.protocol.topics import check_id

NAME_LENGTH = 48  # a certificate's name has room for 64 letters, with the seat and the key's tag


def check_name(db: MembersDb, site: str, entry: MemberEntry) -> None:
    """Raises unless the fleet folder of `site` may add this member."""
    id, role = check_id(entry.id, "a member's name"), entry.role
    if role != "device" and len(id) > NAME_LENGTH:
        raise FedbusError(f"The name {id!r} is over {NAME_LENGTH} letters. Shorten it.")
    if role in (*acl.SEATS, "site") and "." in id:
        raise FedbusError(f"The name {id!r} cannot have a dot, in this role. Use '-'.")
    if site != HUB and (role in ("coordinator", "operator", "viewer", "site") or entry.coordinates):
        raise FedbusError(f"{site!r} is a site, and this role belongs at the hub. Add it there.")
    if reason := name_conflict(db, site, role, id):
        raise FedbusError(reason)
    # A new site must not reserve a name that a member already has.
    reserved = [e.id for e in db.entries() if _is_of_site(e.id, id)] if role == "site" else []
    for name in (id, *reserved):
        if db.find(name) or name == HUB:
            raise FedbusError(
                f"The name {name!r} is taken. Use another, or give that member a new key "
                "with `fedbus fleet reissue`."
            )


def name_conflict(db: MembersDb, site: str, role: MemberRole, id: str) -> str | None:
    """Why this name could clash with one on another of the fleet's brokers, or None."""
    if site != HUB:
        prefix, servers = acl.site_prefix(site), acl.site_servers(site)
        if role == "device" and not id.startswith(prefix):
            return f"The names of this site's devices begin with {prefix!r}. Use {prefix}{id}."
        if role == "server" and id not in servers:
            return f"This site's servers are named {servers[0]} to {servers[-1]}. Use one."
        return None
    if owner := owning_site(db, id):
        return f"{id!r} is kept for the site {owner}. Use another name."
    return None


def owning_site(db: MembersDb, id: str) -> str | None:
    """The site that the hub keeps this name for, if there is one."""
    for name in (id.partition(".")[0], id.rpartition("-")[0]):
        owner = db.find(name)
        if owner and owner.role == "site" and _is_of_site(id, owner.id):
            return owner.id
    return None


def _is_of_site(id: str, site: str) -> bool:
    id, site = id.lower(), site.lower()
    return id.startswith(acl.site_prefix(site)) or id in acl.site_servers(site)
