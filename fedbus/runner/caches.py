"""The model caches of a run's devices, which keep one copy of what many of them download."""

from functools import lru_cache, partial

from fedbus_core.blob import Blob, Buffer
from fedbus_core.brief import Brief
from fedbus_edge_client.model_download import ModelCache
from fedbus_edge_client.round.round import FAST_WINDOW


class Copies:
    """The first copy of the newest brief and of the newest model. Devices only read them."""

    def __init__(self) -> None:
        self.brief = lru_cache(maxsize=1)(partial(Brief.decode, on_device=True))
        self._model: tuple[Blob, Buffer] | None = None

    def model(self, downloaded: tuple[Blob, Buffer]) -> tuple[Blob, Buffer]:
        if self._model is None or self._model[0] != downloaded[0]:
            self._model = downloaded
        return self._model


class SharingCache(ModelCache):
    """One device's. It still downloads all that it needs, so history counts a fleet's bytes."""

    def __init__(self, copies: Copies, *, on_loopback: bool) -> None:
        super().__init__(None)
        self._copies = copies
        if on_loopback:  # there is no slow link to probe for
            self.window.size = FAST_WINDOW

    def decode_brief(self, data: Buffer) -> Brief:
        return self._copies.brief(bytes(data))

    def keep_model(self, model: tuple[Blob, Buffer] | None) -> None:
        super().keep_model(model and self._copies.model(model))
