import contextlib
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedbus_core.settings.compression import CompressionSettings
from fedbus_core.tensors import sketch
from fedbus_core.tensors.update_codec import Malformed, UpdateCodec
from fedbus_core.tensors.weights import Manifest

CODECS = st.sampled_from(["float16", "int8", "topk"])


def mixed(size, scale=1.0, seed=0):
    random = np.random.default_rng(seed)
    return {
        "w": (random.normal(size=size) * scale).astype(np.float32),
        "bn.running_var": random.random(3).astype(np.float32),
        "wide": random.normal(size=(size // 7, 2)) * scale,
        "steps": np.array(seed + 12345678),
    }


def codec_for(weights, name, **settings):
    manifest = Manifest.of(weights)
    delta = manifest.delta(weights, bytes(manifest.size))
    return UpdateCodec(manifest, CompressionSettings(upload=name, **settings)), delta


@given(CODECS, st.integers(0, 700), st.sampled_from([0, 1e-30, 1e-6, 1, 1e12]))
def test_a_codec_is_within_one_step_and_exact_for_statistics(name, size, scale):
    codec, delta = codec_for(mixed(size, scale), name, topk_share=1.0)
    data = codec.encode(delta, np.random.default_rng(0))
    back, exact = codec.decode(data), np.isin(delta, [12345678, *mixed(size)["bn.running_var"]])
    assert len(data) <= codec.largest
    assert (back[exact] == delta[exact]).all()
    step = np.abs(delta[~exact]).max(initial=0) / (1000 if name == "float16" else 126)
    assert np.abs(back - delta).max() <= step


def test_stochastic_rounding_is_right_on_average():
    codec, delta = codec_for({"w": np.array([127, 0.25, -0.1], np.float32)}, "int8")
    random = np.random.default_rng(0)
    mean = np.mean([codec.decode(codec.encode(delta, random)) for _ in range(2000)], axis=0)
    np.testing.assert_allclose(mean, delta, atol=0.03)


def test_top_k_sends_the_largest_changes():
    codec, delta = codec_for(
        {"w": np.array([1, -9, 2, 8, 0, 3], np.float32)}, "topk", topk_share=0.3
    )
    back = codec.decode(codec.encode(delta, np.random.default_rng(0)))
    np.testing.assert_allclose(back, [0, -9, 0, 8, 0, 0], atol=0.08)


@given(CODECS, st.data())
def test_changed_data_is_refused_or_read_as_a_delta_of_the_right_size(name, data):
    codec, delta = codec_for(mixed(40), name)
    good = codec.encode(delta, np.random.default_rng(0))
    size = len(zlib.decompress(good))
    forged = data.draw(st.binary(min_size=size - 1, max_size=size + 1).map(zlib.compress))
    with contextlib.suppress(Malformed):
        assert codec.decode(forged).shape == delta.shape
    for broken in (good[:-3], good + b"x", data.draw(st.binary(max_size=8))):
        with pytest.raises(Malformed):
            codec.decode(broken)


def test_data_that_inflates_past_the_model_is_refused_before_it_takes_memory():
    codec, bomb = codec_for(mixed(1000), "int8")[0], zlib.compress(bytes(50_000_000), 1)
    tracemalloc.start()
    with pytest.raises(Malformed):
        codec.decode(bomb)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


@given(st.sampled_from(["float16", "int8"]), st.integers(0, 500), st.sampled_from([0, 0.01, 50]))
def test_a_sketch_is_close_and_its_difference_loses_nothing(precision, size, scale):
    old, new = mixed(size, scale, seed=1), mixed(size, scale, seed=2)
    manifest = Manifest.of(new)
    base, drawn = (sketch.draw(manifest, precision, manifest.pack(w)) for w in (old, new))
    for held in (None, base):
        assert sketch.unpack(manifest, precision, sketch.pack(drawn, held), held) == drawn
    back = manifest.unpack(sketch.expand(manifest, precision, drawn))
    for name, array in new.items():
        step = np.abs(array).max(initial=0) / (1000 if precision == "float16" else 126)
        assert np.abs(back[name] - array).max(initial=0) <= (step if name[0] == "w" else 0)
