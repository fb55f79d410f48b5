"""Two models' scores, from a device's comparison to the verdict on it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedbus
from fedbus_core.metrics.comparison import Side, compare
from fedbus_core.metrics.scored import Scored
from fedbus_core.protocol.comparison import ClassCounts, Comparison
from fedbus_core.settings.job import Job
from fedbus_edge_client.training.metrics import AutoencoderMetrics
from fedbus_fl_server.aggregation.comparisons import Comparisons

RELEASE = "0" * 32


def job(model=(), **data):
    return Job.model_validate(
        {"rounds": 1, "model": {"file": "m.onnx", **dict(model)}, "data": data}
    )


def worse(old, new):
    comparisons = Comparisons()
    comparisons.add("d0", compare(RELEASE, old, new))
    return (found := comparisons.worse(new.job)) and found.metric


def rare_class(examples, recall, rare=0.005):
    row = np.arange(examples)
    truth, alarms = row < rare * examples, row < recall * rare * examples
    return Side(fedbus.score(truth.astype(int), logits=np.eye(2)[alarms.astype(int)]), job())


@pytest.mark.parametrize("counts", [(2000, 2000), (2000, 20_000), (20_000, 2000)])
@pytest.mark.parametrize(("recall", "verdict"), [(1, None), (0.1, "recall_1")])
def test_recall_is_judged_as_a_rate_where_another_stride_gives_other_counts(
    counts, recall, verdict
):
    assert worse(rare_class(counts[0], 1), rare_class(counts[1], recall)) == verdict


def test_a_class_that_only_the_release_holds_out_decides_nothing():
    assert worse(rare_class(2000, 1), rare_class(2000, 1, rare=0)) is None


def detector(error, scale):
    """An autoencoder whose error in each of two features is so large in the sensors' units."""
    errors = np.random.default_rng(0).normal(size=(1000, 2)) * error / scale
    metrics = AutoencoderMetrics(0.99)
    metrics.add(np.square(errors).mean(1), errors, None)
    return Side(metrics.scored(), job({"autoencoder": True}, features=["a", "b"], scale=scale))


@pytest.mark.parametrize(
    ("error", "scale", "verdict"),
    [(0.1, [0.5, 0.5], None), (1, [100, 100], "loss"), ([0.1, 1], [1, 100], "loss")],
)
def test_autoencoders_are_compared_in_one_unit(error, scale, verdict):
    assert worse(detector(0.1, [1, 1]), detector(error, scale)) == verdict


@pytest.mark.parametrize(("accuracy", "verdict"), [(0.98, None), (0.06, "accuracy_state")])
def test_a_further_output_must_not_collapse(accuracy, verdict):
    settings = job({"losses": {"life": "mse", "state": "cross_entropy"}})
    old, new = (
        Side(Scored({"mae": (0.1, 500), "accuracy_state": (value, 500)}, 500), settings)
        for value in (0.99, accuracy)
    )
    assert worse(old, new) == verdict


SIZES = st.sampled_from([0, 1e-300, 1, 7, 1e30])
NUMBERS = st.sampled_from([-1e30, -1, 0, 0.5, 1, 1e30])
CLAIMS = st.builds(
    Comparison,
    release=st.just(RELEASE),
    metric=st.sampled_from(["accuracy", "loss", "other"]),
    examples=SIZES,
    before=NUMBERS,
    after=NUMBERS,
    variance=SIZES,
    classes=st.dictionaries(st.sampled_from("ab"), st.builds(ClassCounts, *[SIZES] * 5)),
)


@given(st.lists(st.lists(CLAIMS, min_size=1, max_size=3), max_size=4))
def test_any_claims_that_the_protocol_allows_get_a_verdict(claims):
    comparisons = Comparisons()
    for device, compared in enumerate(claims):
        comparisons.add(f"d{device}", compared)
    found = comparisons.worse(job())
    assert comparisons.devices == len(claims)
    assert found is None or found.before != found.after
