"""A run's devices keep one copy of what they have each downloaded."""

import numpy as np

from fedbus.runner.caches import Copies, SharingCache
from fedbus_core.blob import Blob
from fedbus_core.brief import Brief
from fedbus_core.settings.job import Job
from fedbus_core.tensors.weights import Manifest


def two_caches():
    copies = Copies()
    return [SharingCache(copies, on_loopback=True) for _ in range(2)]


def test_a_device_has_only_the_model_that_it_downloaded_and_shares_that():
    (first, second), old, new = two_caches(), Blob.of(b"old"), Blob.of(b"new")
    first.keep_model((old, bytearray(b"old")))
    assert second.model(old) is None

    second.keep_model((old, bytearray(b"old")))
    assert second.model(old) is first.model(old)

    first.keep_model((new, bytearray(b"new")))
    assert (first.model(new), second.model(old), second.model(new)) == (b"new", b"old", None)


def test_equal_briefs_are_decoded_once():
    def brief(rounds):
        job = Job.model_validate({"rounds": rounds, "model": {"file": "w.npz"}})
        return bytearray(Brief(job=job, manifest=Manifest.of({"w": np.zeros(2, "f4")})).encode())

    first, second = two_caches()
    assert first.decode_brief(brief(1)) is second.decode_brief(brief(1))
    assert second.decode_brief(brief(2)).job.rounds == 2
