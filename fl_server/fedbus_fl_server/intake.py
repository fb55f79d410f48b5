"""From a device's announcement to its outcome: judge, give credit, check, add."""

from collections.abc import Callable
from functools import partial

from fedbus_core.download import Window
from fedbus_core.folder import Folder
from fedbus_core.messages.device import Announcement, Duty
from fedbus_core.role import Role
from fedbus_core.screening import MOST_EXAMPLES, Claim, Scales, Typical
from fedbus_core.weights import Manifest
from fedbus_fl_server import arithmetic
from fedbus_fl_server.tally import Tally
from fedbus_fl_server.uploads import Reader, Uploads

UNSCALED = (1.0, 1.0, 1.0)


class Intake:
    def __init__(
        self,
        role: Role,
        folder: Folder,
        manifest: Manifest,
        duty: Duty,
        decided: Callable[[str], None],
    ) -> None:
        self.size = 4 * manifest.count
        self.sum = arithmetic.Sum(manifest)
        self.tally = Tally()
        self.uploads = Uploads(role, folder, self._add, self.size)
        self.claims: dict[str, Claim] = {}
        self.open: dict[str, tuple[Announcement, Window]] = {}  # announced, with no outcome yet
        self.held: set[str] = set()  # of those: waiting for this round's limits
        self.adding: set[str] = set()  # of those: with the worker
        self.outcomes: dict[str, str | None] = {}  # the reason for a refusal, or None
        self.counted: list[str] = []
        self._role, self._manifest, self._duty, self._decided = role, manifest, duty, decided
        self._scales: dict[str, Scales] = {}
        self._typical: Typical | None = None
        self._final = False

    def set_limits(self, typical: Typical | None, final: bool) -> None:
        if (typical, final) != (self._typical, self._final):
            self._typical, self._final = typical, final
            held, self.held = self.held, set()
            for device in sorted(held):
                self._judge(device, None)

    def announce(self, device: str, announcement: Announcement, window: Window) -> None:
        if device in self.adding or device in self.outcomes:
            return
        if device in self.open:
            if self.open[device][0].update == announcement.update:
                return
            self.withdraw(device)  # it lost its update, and has trained again
        data = announcement.data
        self.open[device] = announcement.model_copy(update={"data": None}), window
        if announcement.failure or self._duty == "score":
            self._decide(device, announcement.failure)
        elif announcement.update is None or announcement.update.size != self.size:
            self._decide(device, "wrong_shape")
        elif announcement.examples == 0:
            self._decide(device, "no_examples")
        else:
            self.claims[device] = announcement.claim
            self._judge(device, data)

    def withdraw(self, device: str) -> None:
        """Forget an update that is not yet with the worker. It may be announced again."""
        if device not in self.adding and self.open.pop(device, None):
            self.held.discard(device)
            self.uploads.release(device)

    def withdraw_all(self) -> None:
        self.uploads.clear()
        for device in list(self.open):
            self.withdraw(device)

    def _judge(self, device: str, data: bytes | None) -> None:
        announcement, window = self.open[device]
        verdict = self._typical.judge(announcement.claim) if self._typical else None
        if verdict is None or (verdict != UNSCALED and not self._final):
            self.held.add(device)
        elif isinstance(verdict, str):
            self._decide(device, verdict)
        else:
            assert announcement.update
            self._scales[device] = verdict
            if data is None and self.size:
                self.uploads.ask(device, announcement.update, window)
            else:
                self._add(device, lambda: data or b"", light=True)

    def _add(self, device: str, read: Reader, *, light: bool = False) -> None:
        announcement, scales = self.open[device][0], self._scales[device]

        def add() -> str | None:
            delta = arithmetic.check(read(), announcement, self._manifest)
            if isinstance(delta, str):
                return delta
            self.sum.add(delta, announcement.examples, scales)
            return None

        self.adding.add(device)
        size = self.size if light else float("inf")
        self._role.work(add, partial(self._decide, device), size=size)

    def _decide(self, device: str, refused: str | None) -> None:
        announcement, _ = self.open.pop(device)
        scales = self._scales.pop(device, UNSCALED)
        self.adding.discard(device)
        self.uploads.release(device)
        self.outcomes[device] = refused
        if refused:
            self.tally.refuse(refused)
            self.tally.name(device, refused)
            self._role.log.warning("update refused", device=device, reason=refused)
        else:
            self._count(device, announcement)
            if scales != UNSCALED:
                self.tally.scaled += 1
                self.tally.name(device, "scaled")
                self._role.log.warning("update scaled down", device=device, by=min(scales))
        self._decided(device)

    def _count(self, device: str, announcement: Announcement) -> None:
        self.counted.append(device)
        self.tally.examples += announcement.examples
        heaviest = MOST_EXAMPLES * self._typical.examples if self._typical else float("inf")
        for name, (value, weight) in announcement.scores.items():
            self.tally.score(name, value * min(weight, heaviest), min(weight, heaviest))
