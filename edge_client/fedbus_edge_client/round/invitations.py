"""Which invitation a device follows, and when it requests, computes or declines."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial

from fedbus_core import limits
from fedbus_core.job_state import PERSONAL, SCORE, STATS, RoundOf
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Decline, Invite, Receipt
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Chunk, Missing, Pull
from fedbus_edge_client.limits import DeviceLimits
from fedbus_edge_client.model_download import ModelCache, ModelDownload
from fedbus_edge_client.privacy_budget import PrivacyBudget
from fedbus_edge_client.rollback import RollbackDetector
from fedbus_edge_client.round.local_update import DUTIES, LocalUpdate
from fedbus_edge_client.round.overruns import Overruns
from fedbus_edge_client.round.pending_update import PendingUpdate
from fedbus_edge_client.round.round import DeviceRound, DeviceStage
from fedbus_edge_client.round.update import Update

LANE = "duty"  # of the trainer, which may hang
ROUND_BYTES = 4 * limits.KIB  # of the small messages
ROLLBACK_SECONDS = 3.5  # an invitation is repeated after two and four


class Invitations:
    """Follows the newest invitation, one round at a time."""

    def __init__(
        self,
        role: Role,
        local_update: LocalUpdate,
        cache: ModelCache,
        pending: PendingUpdate,
        budget: PrivacyBudget,
        device_limits: DeviceLimits | None,
        error_changed: Callable[[], None],
        secure_only: bool,
        spare_flash: bool,
    ) -> None:
        self.counted: RoundOf | None = None  # the last update that a server took
        self.error: str | None = None
        self._role, self._local_update, self._cache = role, local_update, cache
        self._pending, self._limits, self._error_changed = pending, device_limits, error_changed
        self._budget, self._secure_only, self._spare_flash = budget, secure_only, spare_flash
        self._rounds: dict[str, DeviceRound] = {}  # the last of each active job
        self._round: DeviceRound | None = None  # the last of all
        self._ended: deque[Invite] = deque(maxlen=limits.JOBS)  # the last of jobs that are over
        self._computing: DeviceRound | None = None  # may be an earlier round than `_round`
        self._latest: dict[str, Update] = {}  # by job. A later round may still want it
        self._overruns = Overruns()
        self._rollback = RollbackDetector(role, ROLLBACK_SECONDS)
        self._listening: str | None = None  # the filter of a server's model broadcast

    def restore(self, invite: Invite, update: Update) -> None:
        """Take up the update that was on disk at the start."""
        server = Peer("server", "unknown")
        self._turn_to(round := DeviceRound(self._role, invite, server, self._download(invite)))
        round.reuse(update)
        self._latest[invite.job] = update
        self._pending.note_on_disk()

    def on_connect(self) -> None:
        self._listening = None

    def tick(self) -> None:
        if self._round:
            self._round.tick()

    def on_invite(self, server: Peer, invite: Invite) -> None:
        last = self._rounds.get(invite.job)
        if invite.duty not in DUTIES:
            self._decline(server, invite, "unknown_duty")
            return
        if last:
            order, seen = (invite.ballot, invite.round), (last.invite.ballot, last.invite.round)
            if order < seen and not self._rollback.persists(invite.ballot, last.invite.ballot):
                return
            if order < seen or invite.round < last.invite.round:
                self._budget.note_rollback(invite.job)
            elif order == seen and last.has_requested and server != last.server:
                self._decline(server, invite, "has_a_server")
                return
        elif self._is_for_ended_job(invite):
            return
        self._rollback.reset()
        # While it computes it is too slow for a round on new terms, as it was for the first.
        revised = last and last is self._computing and invite.masking != last.invite.masking
        if last and last.is_for(invite) and not revised:
            last.renew(invite, server)
            if last is not self._round:  # another job has had a turn meanwhile
                self._turn_to(last)
                last.replace_download(self._download(invite))
        else:
            self._keep_only({invite.job, *(invite.others or ())})
            self._turn_to(DeviceRound(self._role, invite, server, self._download(invite)))
        self._request()

    def _is_for_ended_job(self, invite: Invite) -> bool:
        """As from a server that was frozen while the job went on and finished."""
        last = next((own for own in reversed(self._ended) if own.job == invite.job), None)
        if last is None or (invite.ballot, invite.round) >= (last.ballot, last.round):
            return False
        return not self._rollback.persists(invite.ballot, last.ballot)

    def _turn_to(self, round: DeviceRound) -> None:
        if self._round:
            self._round.download.close()
        self._pending.forget()
        self._round = self._rounds[round.invite.job] = round

    def _keep_only(self, jobs: set[str]) -> None:
        self._ended += [round.invite for job, round in self._rounds.items() if job not in jobs]
        self._rounds = {job: round for job, round in self._rounds.items() if job in jobs}
        self._latest = {job: update for job, update in self._latest.items() if job in jobs}
        self._local_update.keep_only(jobs)
        self._cache.briefs_kept = len(jobs)

    def on_chunk(self, server: Peer, chunk: Chunk) -> None:
        round = self._round
        if round and round.download.on_chunk(server, chunk):
            return
        if round and round.update and round.wants_next and self._cache.keep_early(chunk):
            round.wants_next = False
        else:
            self._listen(None)  # the broadcast is of no use to this device

    def on_missing(self, server: Peer, missing: Missing) -> None:
        if self._round:
            self._round.download.on_missing(server, missing)

    def on_pull(self, server: Peer, pull: Pull) -> None:
        if self._round and server == self._round.server:
            self._round.on_pull(pull)

    def on_receipt(self, server: Peer, receipt: Receipt) -> None:
        round, log = self._round, self._role.log
        if not (round and server == round.server and round.on_receipt(receipt)):
            return
        if receipt.refused in ("closed", "late"):
            log.info("missed the round", round=receipt.round, reason=receipt.refused)
        elif receipt.refused:
            if _sets_error(round.invite):
                self.error = receipt.refused
            self._latest.pop(receipt.job, None)
            self._role.work(
                partial(self._local_update.note_refusal, receipt.job), size=0, lane=LANE
            )
            log.warning("update refused", round=receipt.round, reason=receipt.refused)
        elif round.invite.duty not in (SCORE, PERSONAL, STATS):
            self.counted = RoundOf(receipt.job, receipt.round)
            if round.update and round.update.announcement.spent is not None:
                self._budget.spend(round.invite, round.update)
            log.info("update taken", round=receipt.round)

    def _download(self, invite: Invite) -> ModelDownload:
        blobs = invite.brief, self._local_update.form(invite)
        known = self._local_update.last_forest(invite.job)
        return ModelDownload(self._role, self._cache, blobs, self._compute, self._give_up, known)

    def _give_up(self) -> None:
        if self._round:
            self._round.give_up()

    def _request(self) -> None:
        round = self._round
        assert round
        invite = round.invite
        if self._computing not in (None, round):
            self._overruns.note_busy(invite.job, self._role.now)
            self._decline(round.server, invite, "busy")
            return
        if self._secure_only and invite.masking is None:
            self._role.log.warning(
                "the job is not secure, and --secure-only is set", job=invite.job
            )
            round.reuse(Update.failed(invite, "secure_only"))
        if round.update is None and not self._computing:
            latest = self._latest.get(invite.job)
            if carried := latest and latest.carried_to(invite):
                round.reuse(carried)
                self._pending.keep(invite, carried, math.inf)
            else:
                self._latest.pop(invite.job, None)
                form = self._local_update.form(invite)
                if round.download.model is None and round.download.form != form:
                    round.replace_download(self._download(invite))
        has_begun = round.update or round.has_requested
        if self._budget.exhausted(invite, round.update):
            self._decline(round.server, invite, "privacy_budget")
        elif not has_begun and self._overruns.sits_out(invite, self._role.now):
            self._decline(round.server, invite, "busy")
        elif self._limits and round.stage == DeviceStage.INVITED:
            self._ask_limits(round, self._limits)
        elif round.stage != DeviceStage.ASKING:
            shared = round.can_share(self._cache.window.size)
            self._listen(round.server if shared else None)
            round.request(shared, metered=self._limits is not None)
            self._compute()

    def _ask_limits(self, round: DeviceRound, device_limits: DeviceLimits) -> None:
        size = round.download.lacking + round.invite.upload + ROUND_BYTES
        ask = partial(device_limits.refusal, size, training=not round.update)
        round.ask_limits()
        self._role.work(ask, partial(self._on_limits, round))

    def _on_limits(self, round: DeviceRound, refusal: str | None) -> None:
        round.on_limits(allowed=not refusal)
        if round is not self._round:
            return
        if refusal:
            self._role.log.info("sitting out", round=round.invite.round, reason=refusal)
            self._decline(round.server, round.invite, refusal)
        else:
            self._request()

    def _decline(self, server: Peer, invite: Invite, reason: str) -> None:
        self._listen(None)
        topic = self._role.topics.round(invite.round, "request", server.id, self._role.me.id)
        self._role.publish(topic, Decline(job=invite.job, round=invite.round, reason=reason))

    def _listen(self, server: Peer | None) -> None:
        filter = self._role.topics.round("+", "model", server.id) if server else None
        if filter != self._listening:
            if self._listening:
                self._role.unsubscribe(self._listening)
            if filter:
                self._role.subscribe(filter)
            self._listening = filter

    def _compute(self) -> None:
        """Begin the round's duty, if all that it needs has come."""
        round = self._round
        if not round or round.stage != DeviceStage.REQUESTED or round.update or self._computing:
            return
        brief, model = round.download.brief, round.download.model
        if round.download.unreadable:
            failed = Update.failed(round.invite, "unreadable_job")
            self._on_computed(round, self._role.now, failed)
        elif self._spare_flash and round.private and round.invite.upload:
            # The count of a privacy budget must be on disk, or a reboot would reset it.
            self._on_computed(round, self._role.now, Update.failed(round.invite, "spare_flash"))
        elif brief is not None and model is not None:
            if not round.invite.everyone:
                self._listen(None)
            self._computing = round
            run = partial(self._local_update.run, round.invite, brief, model)
            self._role.work(run, partial(self._on_computed, round, self._role.now), lane=LANE)

    def _on_computed(self, round: DeviceRound, began: float, update: Update) -> None:
        failure, current = update.announcement.failure, round is self._round
        self._computing = None
        self._overruns.note_done(round.invite.job, self._role.now)
        if round.private and update.announcement.update:
            spent = {"spent": self._budget.spent(round.invite)}
            update = Update(update.announcement.model_copy(update=spent), update.data)
        is_news = failure != self.error and (failure or update.announcement.update)
        if is_news and _sets_error(round.invite):
            self.error = failure
            self._error_changed()
        self._latest[round.invite.job] = update
        round.finish(update, wanted=current)
        if current:
            self._pending.keep(round.invite, update, self._role.now - began)
        else:
            self._request()


def _sets_error(invite: Invite) -> bool:
    """Fine-tuning has an error of its own, which ends when a later try succeeds."""
    return invite.duty != PERSONAL
