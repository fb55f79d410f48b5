"""A device's side of secure aggregation. An agent loads this only for a secure job."""

from dataclasses import dataclass, replace

import numpy as np

from fedbus_core.blob import Blob
from fedbus_core.brief import Brief
from fedbus_core.errors import DeviceError
from fedbus_core.protocol.device import Announcement, Invite
from fedbus_core.secure import crypto
from fedbus_core.secure.holders import HOLDERS, CheckHolders
from fedbus_core.secure.sums import Sums, Term, step_of
from fedbus_core.secure.terms import CHECK, Context, Masked, Masking, Part
from fedbus_edge_client.kinds.kind import DeviceInput, DeviceKind
from fedbus_edge_client.round.update import Update


@dataclass(frozen=True, slots=True)
class Plain:
    """An answer before it is masked. It is never sent, and never written to disk."""

    invite: Invite
    update: Update
    model: str  # the SHA-256 of the weights that it is from
    refused: bool = False

    def serves(self, invite: Invite) -> bool:
        """It may be masked again until its sum is over, since that may have been unmasked."""
        own = self.invite
        assert own.masking and invite.masking
        if (own.job, own.duty, own.weights) != (invite.job, invite.duty, invite.weights):
            return False
        failed = self.refused or self.update.announcement.failure
        return own.masking.sum == invite.masking.sum and (own.round == invite.round or not failed)


class Masker:
    """Runs a kind's duty, and lets out only what is masked."""

    def __init__(self, check_holders: CheckHolders | None) -> None:
        self._check_holders = check_holders
        self._plain: Plain | None = None

    def note_refusal(self) -> None:
        self._plain = self._plain and replace(self._plain, refused=True)

    def run(self, kind: DeviceKind, input: DeviceInput) -> Update:
        invite, last = input.invite, self._plain
        terms = self._check(invite, input.brief)
        if last and last.invite.job == invite.job:
            assert last.invite.masking
            if terms.sum < last.invite.masking.sum:
                raise DeviceError(
                    "restored", "The fleet has gone back to a secure round that is over."
                )
        if not (last and last.serves(invite)):
            self._plain = last = None  # so that two updates are never in memory
            last = Plain(invite, kind.run(input), crypto.sha256(input.model))
        self._plain = plain = replace(last, invite=invite, refused=False)
        if failure := plain.update.announcement.failure:
            return Update.failed(invite, failure)
        return self._mask(kind, input, plain, terms)

    def _check(self, invite: Invite, brief: Brief) -> Masking:
        if not (invite.masking and brief.job.secure):
            raise DeviceError("not_secure", "The job and the invitation differ on masking.")
        if not len({holder.key for holder in brief.holders}) == len(brief.holders) == HOLDERS:
            raise DeviceError("unknown_holder", f"The job has no {HOLDERS} key holders.")
        if self._check_holders:  # in each round, since one may have been revoked
            self._check_holders(brief.holders)
        return invite.masking

    def _mask(self, kind: DeviceKind, input: DeviceInput, plain: Plain, terms: Masking) -> Update:
        invite, brief, summands = input.invite, input.brief, kind.summands(input, plain.update)
        assert brief.job.secure
        bounds = {name: t.bound for name, t in summands.terms.items() if t.bound is not None}
        masked = Masked(
            revision=terms.revision, scales=summands.scales, refused=summands.refused, bounds=bounds
        )
        said = Announcement(job=invite.job, round=invite.round, masked=masked, **summands.visible)
        ranges = terms.ranges or {}
        fits = all(name in ranges and bound <= ranges[name] for name, bound in bounds.items())
        if summands.refused or not fits or not summands.terms:
            return Update(said)
        sums, seeds = Sums(), crypto.new_seeds()
        for name, term in {**summands.terms, CHECK.name: Term(np.ones(1), CHECK.width)}.items():
            part = Part(name, term.values.size, term.width)
            sums.put(part, term, step_of(part, ranges))
        parts = tuple(sums.totals)
        sums.add_streams(parts, [crypto.stream(seed) for seed in seeds])
        least = brief.job.secure.min_devices
        context = Context(invite.job, invite.round, terms.sum, least, brief.sha256, plain.model)
        uploaded = len(bounds) or len(parts)
        data = sums.encode(parts[:uploaded])
        sealed = {
            "parts": parts,
            "envelopes": crypto.seal(seeds, brief.holders, context, input.task.device),
            "rest": bytes(sums.encode(parts[uploaded:])),
        }
        changes = {"update": Blob.of(data), "masked": masked.model_copy(update=sealed)}
        return Update(said.model_copy(update=changes), data)
