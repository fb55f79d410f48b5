"""The key holders of secure jobs: which daemons a new job gets, and which of a job's are there."""

from fedbus_coordinator.membership import Membership
from fedbus_core.secure.holders import HOLDERS, Holder, IsRevoked, VouchedHolder
from fedbus_core.secure.terms import SecureJob


def choose_holders(
    members: Membership, is_revoked: IsRevoked | None
) -> tuple[VouchedHolder, ...] | None:
    """Servers first, since they store each set of devices anyway. None until all have sent proof.

    A site's machine can certify any number of servers, so devices accept one from each site.
    """
    chosen: list[VouchedHolder] = []
    for report in members.holder_reports():
        if (new := report.vouched) is None:
            return None
        if is_revoked and is_revoked(new):
            continue
        if not any(old.key == new.key or (new.site and old.site == new.site) for old in chosen):
            chosen.append(new)
        if len(chosen) == HOLDERS:
            break
    return tuple(chosen)


def present_holders(secure: SecureJob, members: Membership) -> tuple[int, ...]:
    """Their numbers."""
    running = {(r.holder.peer, r.holder.key) for r in members.holder_reports() if r.holder}
    return tuple(at for at, own in enumerate(secure.holders) if (own.peer, own.key) in running)


def absent_holders(secure: SecureJob, members: Membership) -> list[str]:
    """As an operator must hear of them."""
    present = present_holders(secure, members)

    def name(holder: Holder) -> str:
        others = (report.holder for report in members.holder_reports())
        has_new_key = any(other and other.peer == holder.peer for other in others)
        return holder.name + " with its old state folder" * has_new_key

    return [name(holder) for at, holder in enumerate(secure.holders) if at not in present]
