"""Updates go through the sums of several servers, and the result is compared with plain numpy."""

from random import Random

import msgpack
import numpy as np
import pytest

from fedbus_core import sampling
from fedbus_core.blob import Blob
from fedbus_core.job_state import Budget
from fedbus_core.protocol.device import Announcement
from fedbus_core.screening import UNSCALED
from fedbus_core.settings.aggregate import AggregateSettings
from fedbus_core.settings.job import Job
from fedbus_core.settings.privacy import PrivacySettings
from fedbus_core.tensors.update_codec import UpdateCodec
from fedbus_core.tensors.weights import Manifest
from fedbus_fl_server.aggregation.aggregate import Contribution, Encoded
from fedbus_fl_server.aggregation.fedavg import FedAvg, Groups
from fedbus_fl_server.aggregation.median import GeometricMedian
from fedbus_fl_server.aggregation.privacy import PrivateMean
from fedbus_fl_server.aggregation.scores import ScoreSums
from fedbus_fl_server.aggregation.staleness import StaleUpdateBuffer
from fedbus_fl_server.aggregation.update_sum import UpdateSum

MANIFEST = Manifest.of({"w": np.zeros(6, np.float32)})
DELTAS = np.random.default_rng(0).normal(size=(12, 6)).astype(np.float32)
EXAMPLES = np.arange(10, 130, 10)
PLAIN = AggregateSettings()


def update(device, delta, examples=1, *, staleness=0, scales=UNSCALED, manifest=MANIFEST, **told):
    delta = np.asarray(delta, "<f4")
    data = delta.tobytes()
    told.setdefault("update", Blob.of(data))
    told.setdefault("norms", manifest.norms(delta))
    announcement = Announcement(job="job", round=1, examples=int(examples), **told)
    return Contribution(f"d{device}", announcement, staleness, scales, None), data


def new_sum(aggregator, manifest=MANIFEST):
    job = Job(rounds=1, model={"file": "w.npz"})
    return UpdateSum(manifest, UpdateCodec(manifest, job.compression), aggregator, ScoreSums(job))


def combine(aggregator, updates, servers=1, manifest=MANIFEST):
    """The fleet's update, and the aggregator's next state."""
    total = new_sum(aggregator, manifest)
    for server in range(servers):
        own = new_sum(aggregator, manifest)
        for contribution, data in updates[server::servers]:
            assert own.add(contribution, data) is None
        head, body = own.encode()
        total.merge(Encoded(msgpack.unpackb(msgpack.packb(head)), body and bytes(body)))
    combined = aggregator.combine(Groups(total.sums, total.weights, total.group_examples))
    return combined.update(slice(0, manifest.count)), combined.state


def usual(**options):
    return [update(n, DELTAS[n], EXAMPLES[n], **options) for n in range(len(DELTAS))]


def clipped(deltas, norm):
    return deltas * np.minimum(1, norm / np.linalg.norm(deltas, axis=1, keepdims=True))


@pytest.mark.parametrize("servers", [1, 3, 13])
@pytest.mark.parametrize(
    ("settings", "options", "deltas"),
    [
        (PLAIN, {}, DELTAS),
        (AggregateSettings(clip=2.0), {}, clipped(DELTAS, 2)),
        (PLAIN, {"scales": (0.25, 1, 1)}, DELTAS / 4),
        (PLAIN, {"staleness": 3}, DELTAS / 2),
    ],
    ids=["plain", "clipped", "scaled", "stale"],
)
def test_fedavg_is_the_mean_weighted_by_examples(settings, options, deltas, servers):
    found, _ = combine(FedAvg(settings), usual(**options), servers)
    assert found == pytest.approx(np.average(deltas, axis=0, weights=EXAMPLES), abs=1e-6)


def test_a_stale_update_leaves_the_statistics_alone():
    manifest = Manifest.of({"w": np.zeros(1, np.float32), "running_var": np.ones(1, np.float32)})
    late = update(0, [4, -4], staleness=3, manifest=manifest)
    assert combine(FedAvg(PLAIN), [late], manifest=manifest)[0].tolist() == [2, 0]


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        (update(0, DELTAS[0], update=Blob.of(b"other")), "wrong_checksum"),
        (update(0, DELTAS[0, :5], norms=(1, 0, 0)), "wrong_shape"),
        (update(0, [np.nan] * 6, norms=(1, 0, 0)), "not_finite"),
        (update(0, [2, 0, 0, 0, 0, 0], norms=(1.9, 0, 0)), "wrong_norm"),
    ],
)
def test_an_update_that_is_not_as_announced_adds_nothing(sent, reason):
    total = new_sum(FedAvg(PLAIN))
    assert total.add(*sent) == reason
    assert (total.sums, total.weights) == (None, [0])


@pytest.mark.parametrize("servers", [1, 3])
def test_the_median_is_the_point_nearest_to_the_means_of_nine_groups(servers):
    deltas = np.random.default_rng(1).normal(1, 1, size=(40, 6)).astype(np.float32)
    deltas[0] = -1000
    groups = np.array([sampling.key(f"1/d{n}") % 9 for n in range(40)])
    means = np.array([deltas[groups == group].mean(axis=0) for group in set(groups)])
    nearest = np.median(means, axis=0)
    for _ in range(500):
        nearest = np.average(means, axis=0, weights=1 / np.linalg.norm(means - nearest, axis=1))
    updates = [update(n, delta, examples=1 + 100 * n) for n, delta in enumerate(deltas)]
    found, _ = combine(GeometricMedian(PLAIN, MANIFEST), updates, servers)
    assert found == pytest.approx(nearest, abs=0.01)


def test_the_median_of_equal_updates_is_that_update():
    updates = [update(n, DELTAS[0]) for n in range(3)]
    assert combine(GeometricMedian(PLAIN, MANIFEST), updates)[0] == pytest.approx(DELTAS[0])


def private(noise, clip=2.0):
    budget = Budget(participations=1, noise=noise, divisor=20, fleet=20)
    return PrivateMean(PrivacySettings(epsilon=1, clip=clip), budget, Random(0).randbytes)


def test_the_private_mean_clips_ignores_examples_and_has_a_fixed_divisor():
    found, _ = combine(private(noise=0), usual(), servers=2)
    assert found == pytest.approx(clipped(DELTAS, 2).sum(axis=0) / 20, abs=1e-4)


def test_one_device_moves_the_private_sum_by_less_than_the_clip():
    for n, delta in enumerate(DELTAS):
        found, _ = combine(private(noise=0), [update(n, 1000 * delta)])
        assert 1.999 < np.linalg.norm(20 * found) < 2


def test_the_private_means_noise_is_normal_with_the_stated_spread():
    count = 40_001
    manifest = Manifest.of({"w": np.zeros(count, np.float32)})
    nothing = update(0, np.zeros(count), manifest=manifest)
    noise = combine(private(noise=3), [nothing], manifest=manifest)[0] / (3 * 2 / 20)
    # The shares of a standard normal below -2, -1, 0, 1 and 2, each within four standard errors.
    shares = [(noise < x).mean() for x in range(-2, 3)]
    assert shares == pytest.approx([0.0228, 0.1587, 0.5, 0.8413, 0.9772], abs=0.01)
    assert abs(np.corrcoef(noise[:20_000], noise[20_001:])[0, 1]) < 0.03


def test_without_late_updates_the_buffer_is_fedavg():
    found, _ = combine(StaleUpdateBuffer(PLAIN, None, 100), usual(), servers=2)
    assert found == pytest.approx(np.average(DELTAS, axis=0, weights=EXAMPLES))


# An update of 30 examples that took 4 rounds has a weight of 120. Each round gives out a quarter
# of what is left, or an equal share of it if the job ends sooner.
@pytest.mark.parametrize(
    ("rounds", "weights"), [(100, [30, 22.5, 16.875]), (5, [30, 22.5, 22.5]), (2, [60, 60])]
)
def test_the_buffer_spreads_a_late_update_over_the_next_rounds(rounds, weights):
    fresh, late, state = DELTAS[0], DELTAS[1], None
    for round, weight in enumerate(weights):
        updates = [update(0, fresh, 10), *([] if round else [update(1, late, 30, staleness=3)])]
        found, state = combine(StaleUpdateBuffer(PLAIN, state, rounds - round), updates)
        assert found == pytest.approx(np.average([fresh, late], axis=0, weights=[10, weight]))
