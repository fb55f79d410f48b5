import numpy as np
import pytest

from fedbus_core.settings.aggregate import AggregateSettings
from fedbus_core.tensors.weights import BLOCK, Manifest
from fedbus_fl_server.aggregation.optimisers import Optimiser


def run(settings, weights, deltas):
    """Each round has a new optimiser, which gets only the stored state."""
    manifest, state = Manifest.of(weights), None
    buffer = manifest.pack(weights)
    for delta in deltas:
        optimiser = Optimiser(AggregateSettings(**settings), manifest, state)
        buffer = optimiser.apply(buffer, lambda part, delta=delta: np.array(delta[part], float))
        state = optimiser.state()
    return buffer and manifest.unpack(buffer)


def reference(name, deltas, rate, beta1=0.0, beta2=0.99, tau=0.001):
    """Algorithm 2 of Reddi et al. 2021, and heavy-ball momentum."""
    x, m, v = 0, 0, tau**2
    for d in deltas:
        if name in ("avg", "momentum"):
            m = beta1 * m + d
            x = x + rate * m
            continue
        m = beta1 * m + (1 - beta1) * d
        yogi = v - (1 - beta2) * d**2 * np.sign(v - d**2)
        v = yogi if name == "yogi" else beta2 * v + (1 - beta2) * d**2
        x = x + rate * m / (np.sqrt(v) + tau)
    return x


TUNED = {"learning_rate": 0.1, "momentum": 0.0, "beta2": 0.5, "tau": 0.1}


@pytest.mark.parametrize(
    ("name", "settings", "constants"),
    [
        ("avg", {}, (1,)),
        ("avg", {"learning_rate": 0.5}, (0.5,)),
        ("momentum", {}, (1, 0.7)),
        ("momentum", {"learning_rate": 0.5, "momentum": 0.2}, (0.5, 0.2)),
        ("adam", {}, (0.01, 0.9)),
        ("adam", TUNED, (0.1, 0.0, 0.5, 0.1)),
        ("yogi", {}, (0.01, 0.9)),
        ("yogi", TUNED, (0.1, 0.0, 0.5, 0.1)),
    ],
)
def test_an_optimiser_follows_its_formula(name, settings, constants):
    deltas = np.random.default_rng(0).normal(size=(4, BLOCK + 5))
    found = run({"optimizer": name} | settings, {"w": np.zeros(BLOCK + 5, np.float32)}, deltas)
    np.testing.assert_allclose(found["w"], reference(name, deltas, *constants), atol=1e-5)


def test_statistics_move_by_the_mean_and_counters_stay_exact():
    weights = {"steps": np.array([2**60 + 1]), "running_mean": np.ones(1, np.float32)}
    found = run({"optimizer": "adam"}, weights, [[1.6, 0.5]])
    assert (found["steps"].tolist(), found["running_mean"].tolist()) == ([2**60 + 3], [1.5])


def test_a_step_out_of_the_dtypes_range_gives_no_model():
    assert run({}, {"w": np.array([60_000], np.float16)}, [[10_000]]) is None
