"""The releases that a device holds, as files in its state folder. Call it from `Work` only.

NAME.onnx or NAME.npz   the model, for the application on this device
release-NAME            which release that is
held-NAME               its brief and weights, for the next candidate to be compared with
unfit-NAME              the digest of a candidate that failed here, where the release works
tune-NAME               the release, for as long as it is still to be fine-tuned
copy-NAME               the release, once its fine-tuned copy has taken its place
"""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

import msgpack

from fedbus_core import limits
from fedbus_core.blob import Buffer
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.stored import frame
from fedbus_core.release import PERSONAL_KEY, Release
from fedbus_core.values import DEFAULT_MODEL
from fedbus_edge_client.state import decode_brief, read_state_file

if TYPE_CHECKING:
    from fedbus_core.brief import Brief

ONNX, NPZ = ENDINGS = ".onnx", ".npz"
RELEASE = "release"  # format 1 had one model, and this as the file's whole name


class ReleasedFiles:
    """Writes a release for the application, and reads it back for the agent."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def load(self) -> dict[str, Release]:
        """Each model's release. One whose file is gone is left out, so it is delivered again."""
        names, releases = self._folder.names(), {}
        for name in sorted(name for name in names if name.partition("-")[0] == RELEASE):
            if name.endswith(ENDINGS):
                continue
            release = read_state_file(self._folder, name, Release.model_validate_json)
            if release and any(release.model + ending in names for ending in ENDINGS):
                releases[release.model] = release
        return dict(list(releases.items())[: limits.RELEASES])

    def write_model(
        self, release: Release, brief: Brief, model: Buffer, *, personal: bool = False
    ) -> str:
        """Returns the name of the file. A `personal` model is the release's fine-tuned copy."""
        metadata = release.metadata | ({PERSONAL_KEY: "true"} if personal else {})
        name, stale = (release.model + e for e in ((ONNX, NPZ) if brief.plan else (NPZ, ONNX)))
        if brief.plan:
            content = brief.onnx_file(model, release.scores, metadata)
        else:
            from fedbus_core.tensors.weights import write_npz  # loads numpy

            write_npz(file := io.BytesIO(), brief.manifest.unpack(model), metadata)
            content = file.getvalue()
        self._folder.write(name, content, shared=True)
        if not personal:  # at once, or after a crash the last release's copy could replace this
            self._folder.delete(f"tune-{release.model}")
            self._folder.delete(f"copy-{release.model}")
        self._folder.delete(stale)
        return name

    def write_release(self, release: Release, brief: Brief, model: Buffer) -> None:
        """The last step of installing. After a crash before it, the release is delivered again."""
        held = msgpack.packb((brief.encode(), model))
        self._folder.write(f"held-{release.model}", *frame(held))
        described = frame(release.model_dump_json().encode())
        if brief.job.personal:
            self._folder.write(f"tune-{release.model}", *described)
        self._folder.write(f"release-{release.model}", *described)
        if release.model == DEFAULT_MODEL:
            self._folder.delete(RELEASE)

    def awaits_personal(self, release: Release) -> bool:
        """False once the choice is made, and once another release has taken this one's place."""
        return self._is_in(f"tune-{release.model}", release)

    def has_personal(self, release: Release) -> bool:
        return self._is_in(f"copy-{release.model}", release)

    def note_personal_chosen(self, release: Release, *, kept_copy: bool) -> None:
        if kept_copy:
            self._folder.write(f"copy-{release.model}", *frame(release.model_dump_json().encode()))
        self._folder.delete(f"tune-{release.model}")

    def _is_in(self, name: str, release: Release) -> bool:
        return read_state_file(self._folder, name, Release.model_validate_json) == release

    def note_unfit(self, model: str, weights: str) -> None:
        self._folder.write(f"unfit-{model}", *frame(weights.encode()))

    def is_unfit(self, release: Release) -> bool:
        failed = read_state_file(self._folder, f"unfit-{release.model}", bytes.decode)
        return failed == release.weights.digest

    def held(self, model: str) -> tuple[Brief, Buffer] | None:
        """The brief and the weights of this model's release, if the device has them."""

        def decode(content: bytes) -> tuple[Brief, Buffer]:
            brief, weights = msgpack.unpackb(content)
            return decode_brief(brief), weights

        return read_state_file(self._folder, f"held-{model}", decode)
