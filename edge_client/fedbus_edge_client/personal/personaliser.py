"""Puts a fine-tuned copy in the place of each release whose job has [personal], if it is better.

The release itself is installed first, and nothing of that waits for this. Fine-tuning takes its
turn with the device's training, since a trainer gets one call at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from fedbus_core.blob import Buffer, digest
from fedbus_core.errors import DeviceError
from fedbus_core.machine.backoff import backoff
from fedbus_core.machine.role import Role
from fedbus_core.release import Release
from fedbus_edge_client.installer import LANE as RELEASE_LANE
from fedbus_edge_client.installer import OnRelease
from fedbus_edge_client.limits import DeviceLimits
from fedbus_edge_client.released_files import ReleasedFiles
from fedbus_edge_client.round.invitations import LANE as TRAINER_LANE
from fedbus_edge_client.round.update import failure_of

if TYPE_CHECKING:
    from fedbus_core.brief import Brief
    from fedbus_edge_client.personal.fine_tuner import FineTuner

FIRST_RETRY, LONGEST_RETRY = 60.0, 3600.0


@dataclass(slots=True)
class _Tuning:
    """A release, and how far the device has come with its choice."""

    release: Release
    retry_at: float | None = None  # None while work on it is under way
    failures: int = 0
    shows_copy: bool = False  # the device has kept a copy, and may say so


class _NotNow(Exception):
    """The owner's --only-if says no."""


class Personaliser:
    """Chooses once for each release, and tries again until it has."""

    def __init__(
        self,
        role: Role,
        tuner: Callable[[], FineTuner],
        files: ReleasedFiles,
        device_limits: DeviceLimits | None,
        on_release: OnRelease | None,
        changed: Callable[[], None],
    ) -> None:
        self._role, self._tuner, self._files, self._limits = role, tuner, files, device_limits
        self._on_release, self._changed = on_release, changed
        self._tunings: dict[str, _Tuning] = {}  # by model
        self._errors: dict[str, str] = {}  # by model

    @property
    def error(self) -> str | None:
        return next(iter(self._errors.values()), None)

    @property
    def copies(self) -> tuple[str, ...]:
        """The models of which the device has kept a copy, as far as it may tell the fleet."""
        return tuple(model for model, tuning in self._tunings.items() if tuning.shows_copy)

    def on_installed(self, releases: Mapping[str, Release]) -> None:
        """With a new release, or with those that were on disk at the start."""
        for model, release in releases.items():
            self._errors.pop(model, None)
            self._tunings[model] = tuning = _Tuning(release)
            wanted = partial(self._files.awaits_personal, release)
            begin, failed = partial(self._begin, tuning), partial(self._failed, tuning)
            self._role.work(wanted, begin, failed, lane=RELEASE_LANE)
            self._look_for_copy(tuning)

    def tick(self) -> None:
        for tuning in self._tunings.values():
            if tuning.retry_at is not None and self._role.due(tuning.retry_at):
                self._begin(tuning)

    def _begin(self, tuning: _Tuning, wanted: bool = True) -> None:
        tuning.retry_at = None
        if wanted:
            choose, failed = partial(self._choose, tuning.release), partial(self._failed, tuning)
            self._role.work(choose, partial(self._chosen, tuning), failed, lane=TRAINER_LANE)

    def _choose(self, release: Release) -> tuple[Brief, Buffer] | None:
        """The copy, if it is better."""
        from fedbus_edge_client.personal.choice import is_better  # loads numpy

        held = self._files.held(release.model)
        if held is None or digest(held[1]) != release.weights.digest or not held[0].job.personal:
            return None  # a later release has come
        if self._limits and not self._limits.allows_training():
            raise _NotNow
        brief, model = held
        tuned = self._tuner().run(release.job, brief, model)
        if not tuned.shared.scores:
            raise DeviceError(
                "nothing_held_out",
                "No copy can be judged. It needs held-out data, and an own trainer an `evaluate`.",
            )
        return (brief, tuned.model) if is_better(tuned.copy, tuned.shared, brief.job) else None

    def _chosen(self, tuning: _Tuning, copy: tuple[Brief, Buffer] | None) -> None:
        write, failed = partial(self._write, tuning.release, copy), partial(self._failed, tuning)
        self._role.work(write, partial(self._set_error, tuning), failed, lane=RELEASE_LANE)
        self._look_for_copy(tuning)

    def _look_for_copy(self, tuning: _Tuning) -> None:
        def found(shows_copy: bool) -> None:
            if shows_copy != tuning.shows_copy:
                tuning.shows_copy = shows_copy
                self._changed()

        look, failed = partial(self._shows_copy, tuning.release), partial(self._failed, tuning)
        self._role.work(look, found, failed, lane=RELEASE_LANE)

    def _shows_copy(self, release: Release) -> bool:
        """The choice follows from the device's data, so a private or secure job hides it."""
        held = self._files.held(release.model) if self._files.has_personal(release) else None
        return held is not None and not (held[0].job.privacy or held[0].job.secure)

    def _write(self, release: Release, copy: tuple[Brief, Buffer] | None) -> str | None:
        """Returns an error, if the owner's command fails. A crash makes it run again."""
        if not self._files.awaits_personal(release):
            return None
        succeeded = True
        if copy:
            name = self._files.write_model(release, *copy, personal=True)
            succeeded = self._on_release is None or self._on_release(release, name)
        self._files.note_personal_chosen(release, kept_copy=copy is not None)
        self._role.log.info("fine-tuned", model=release.model, kept="copy" if copy else "release")
        return None if succeeded else "on_release_failed"

    def _failed(self, tuning: _Tuning, error: Exception) -> None:
        tuning.retry_at = self._role.now + FIRST_RETRY
        if not isinstance(error, _NotNow):
            delay = backoff(tuning.failures, FIRST_RETRY, LONGEST_RETRY)
            tuning.retry_at, tuning.failures = self._role.now + delay, tuning.failures + 1
            self._set_error(tuning, f"personal:{failure_of(error, self._role.me.id)}"[:64])
        self._role.wake(tuning.retry_at)

    def _set_error(self, tuning: _Tuning, error: str | None) -> None:
        model = tuning.release.model
        if self._tunings[model] is not tuning or error == self._errors.get(model):
            return
        if error:
            self._errors[model] = error
        else:
            del self._errors[model]
        self._changed()
