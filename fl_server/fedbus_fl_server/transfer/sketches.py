"""The compressed forms of the model that devices may fetch: whole, or as a difference."""

from collections.abc import Callable
from functools import partial

from fedbus_core import limits
from fedbus_core.blob import Blob, Buffer, digest
from fedbus_core.brief import Brief
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Difference, Sketch
from fedbus_core.tensors import sketch

MOST_BASES = 16
BASES_BUDGET = 4 * limits.MIB  # each round, every earlier sketch costs one more compression

Packed = dict[str | None, tuple[Blob, bytes]]  # by the digest of the base


class Sketches:
    """One job's recent sketches, from which each round's forms are packed."""

    def __init__(self, role: Role, ready: Callable[[], None]) -> None:
        self.blobs: dict[str, Buffer] = {}
        self._role, self._on_ready = role, ready
        self._recent: dict[str, bytes] = {}  # by digest, the current one last
        self._packed: Packed = {}
        self._wanted: Blob | None = None
        self._ready = False

    @property
    def digest(self) -> str:
        """Of the current sketch."""
        return next(reversed(self._recent))

    def prepare(
        self, model: Blob, weights: Buffer, brief: Brief, precision: sketch.Precision | None
    ) -> bool:
        """Whether devices can be invited to this model yet."""
        if precision is None:
            self._recent, self._packed, self.blobs, self._wanted = {}, {}, {}, None
            return True
        if self._wanted != model:
            bases, self._wanted, self._ready = self._recent, model, False
            draw = partial(sketch.draw, brief.manifest, precision, weights)
            self._role.work(lambda: _pack(draw(), bases), partial(self._drawn, model))
        return self._ready

    def offer(self, held: str | None) -> Sketch | None:
        """For a device that was last given the sketch `held`."""
        if not self._packed:
            return None
        whole, known = self._packed[None][0], self._packed.get(held) if held else None
        smaller = held and known and known[0].size < whole.size
        difference = Difference(base=held, packed=known[0]) if held and known and smaller else None
        return Sketch(digest=self.digest, packed=whole, difference=difference)

    def _drawn(self, wanted: Blob, result: tuple[dict[str, bytes], Packed]) -> None:
        if wanted == self._wanted:
            self._recent, self._packed = result
            self.blobs = {blob.digest: data for blob, data in self._packed.values()}
            self._ready = True
            self._on_ready()


def _pack(new: bytes, bases: dict[str, bytes]) -> tuple[dict[str, bytes], Packed]:
    count = min(MOST_BASES, max(1, BASES_BUDGET // max(len(new), 1)))
    recent = dict(list(bases.items())[-count:])
    forms = {None: sketch.pack(new, None)} | {k: sketch.pack(new, b) for k, b in recent.items()}
    recent.pop(name := digest(new), None)
    return recent | {name: new}, {base: (Blob.of(data), data) for base, data in forms.items()}
