"""From a device's announcement to its outcome: judge, give credit, check, add."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fedbus_core import sampling
from fedbus_core.brief import Brief
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Announcement, Duty
from fedbus_core.screening import MOST_EXAMPLES, Baseline, Scales, UpdateStats
from fedbus_core.task import SKIPPED_ROWS
from fedbus_core.tensors.update_codec import UpdateCodec
from fedbus_core.transfer.download import Window
from fedbus_fl_server.aggregation import arithmetic
from fedbus_fl_server.aggregation.aggregators import Method
from fedbus_fl_server.aggregation.round_stats import RoundStats
from fedbus_fl_server.round.uploads import Reader, Uploads

UNSCALED = (1.0, 1.0, 1.0)
LEDGER_ENTRY = struct.Struct("<QII")


@dataclass(slots=True)
class Entry:
    """An announced update with no outcome yet."""

    announcement: Announcement
    trained: int  # the round
    window: Window
    scales: Scales = UNSCALED


class Intake:
    def __init__(
        self, role: Role, folder: Folder, brief: Brief, duty: Duty, decided: Callable[[str], None]
    ) -> None:
        self.codec = UpdateCodec(brief.manifest, brief.job.compression)
        self.method = Method(brief.job)
        self.sum = arithmetic.Sum(brief.manifest, self.method.groups)
        self.tally = RoundStats(weights=self.method.no_weights())
        self.uploads = Uploads(role, folder, self._add, self.codec.largest)
        self.claims: dict[str, UpdateStats] = {}
        self.open: dict[str, Entry] = {}
        self.held: set[str] = set()  # of those: waiting for this round's limits
        self.adding: set[str] = set()  # of those: with the worker
        self.outcomes: dict[str, str | None] = {}  # the reason for a refusal, or None
        self.counted: list[bytes] = []  # as ledger entries
        self._role, self._manifest, self._duty = role, brief.manifest, duty
        self._decided = decided
        self._typical: Baseline | None = None
        self._final = False

    @property
    def has_limits(self) -> bool:
        return self._typical is not None or self.method.private

    def set_limits(self, typical: Baseline | None, final: bool) -> None:
        if (typical, final) != (self._typical, self._final):
            self._typical, self._final = typical, final
            held, self.held = self.held, set()
            for device in sorted(held):
                self._judge(device, None)

    def announce(
        self, device: str, announcement: Announcement, window: Window, oldest: int, skips: int
    ) -> None:
        """`oldest` is the first round whose update may still count for this device."""
        if device in self.adding or device in self.outcomes:
            return
        if device in self.open:
            if self.open[device].announcement.update == announcement.update:
                return
            self.withdraw(device)  # it lost its update, and has trained again
        data, update = announcement.data, announcement.update
        trained, staleness = announcement.trained, max(0, announcement.staleness - skips)
        bare = announcement.model_copy(update={"data": None, "staleness": staleness})
        self.open[device] = Entry(bare, trained, window)
        if announcement.failure or self._duty == "score":
            self._decide(device, announcement.failure)
        elif update is None or update.size > self.codec.largest:
            self._decide(device, "wrong_shape")
        elif announcement.examples == 0:
            self._decide(device, "no_examples")
        elif trained < oldest:
            self._decide(device, "stale")
        elif self.method.private:
            self._fetch(device, data)
        else:
            self.claims[device] = announcement.claim
            self._judge(device, data)

    def withdraw(self, device: str) -> None:
        """Forget an update that is not yet with the worker. It may be announced again."""
        if device in self.open and device not in self.adding:
            del self.open[device]
            self.held.discard(device)
            self.uploads.release(device)

    def withdraw_all(self) -> None:
        self.uploads.clear()
        for device in list(self.open):
            self.withdraw(device)

    def _judge(self, device: str, data: bytes | None) -> None:
        entry = self.open[device]
        verdict = self._typical.judge(entry.announcement.claim) if self._typical else None
        if verdict is None or (verdict != UNSCALED and not self._final):
            self.held.add(device)
        elif isinstance(verdict, str):
            self._decide(device, verdict)
        else:
            entry.scales = verdict
            self._fetch(device, data)

    def _fetch(self, device: str, data: bytes | None) -> None:
        entry = self.open[device]
        assert entry.announcement.update
        if data is None and entry.announcement.update.size:
            self.uploads.ask(device, entry.announcement.update, entry.window)
        else:
            self._add(device, lambda: data or b"", in_memory=True)

    def _add(self, device: str, read: Reader, *, in_memory: bool = False) -> None:
        entry, method, typical = self.open[device], self.method, self._typical
        announcement = entry.announcement

        def add() -> str | None:
            checked = arithmetic.check(read(), announcement, self._manifest, self.codec)
            if isinstance(checked, str):
                return checked
            delta, norms = checked
            factors = method.factors(norms, entry.scales, typical, announcement.staleness)
            group, weight = method.place(device, announcement)
            self.sum.add(delta, group, tuple(weight * factor for factor in factors))
            return None

        self.adding.add(device)
        size = 4 * self._manifest.count if in_memory else math.inf
        self._role.work(add, partial(self._decide, device), size=size)

    def _decide(self, device: str, refused: str | None) -> None:
        entry = self.open.pop(device)
        self.adding.discard(device)
        self.uploads.release(device)
        self.outcomes[device] = refused
        if refused:
            self.tally.refuse(refused)
            self.tally.name(device, refused)
            self._role.log.warning("update refused", device=device, reason=refused)
        else:
            self._count(device, entry.announcement, entry.trained)
            if entry.scales != UNSCALED:
                self.tally.scaled += 1
                self.tally.name(device, "scaled")
                self._role.log.warning("update scaled down", device=device, by=min(entry.scales))
        self._decided(device)

    def _count(self, device: str, announcement: Announcement, trained: int) -> None:
        tally, method = self.tally, self.method
        self.counted.append(LEDGER_ENTRY.pack(sampling.key(device), trained, 1))
        method.count(tally.weights, device, announcement)
        tally.late += announcement.staleness > 0
        if method.private:
            return
        tally.examples += announcement.examples
        heaviest = MOST_EXAMPLES * self._typical.examples if self._typical else math.inf
        for name, (value, weight) in announcement.scores.items():
            weight = 1 if name == SKIPPED_ROWS else min(weight, heaviest)
            tally.score(name, value * weight, weight)
