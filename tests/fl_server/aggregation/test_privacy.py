import numpy as np
import pytest

from fedbus_core.protocol.control import OpenRound
from fedbus_core.settings.privacy import PrivacySettings
from fedbus_fl_server.aggregation import privacy


def opening(sampled, connected):
    return OpenRound.model_construct(sampled=sampled, connected=connected)


def delta_by_integration(epsilon, participations, noise):
    """The definition: how far the outputs with a device exceed e^epsilon times those without."""
    x, step = np.linspace(-20, 20, 40_001, retstep=True)
    shift = np.sqrt(participations) / noise
    present, absent = (np.exp(-((x - mean) ** 2) / 2) / np.sqrt(2 * np.pi) for mean in (shift, 0))
    return np.maximum(present - np.exp(epsilon) * absent, 0).sum() * step


@pytest.mark.parametrize(("participations", "noise"), [(1, 1.0), (10, 8.0), (100, 3.0)])
def test_epsilon_is_the_least_that_meets_delta(participations, noise):
    epsilon = privacy.epsilon(participations, noise, 1e-5)
    assert delta_by_integration(epsilon, participations, noise) == pytest.approx(1e-5, rel=1e-3)


def test_a_device_that_never_counted_has_spent_nothing():
    assert privacy.epsilon(0, 1.0, 1e-5) == 0


@pytest.mark.parametrize(
    ("stated", "sampled", "participations"),
    [(None, 100, 30), (None, 10, 3), (None, 11, 4), (7, 10, 7)],
)
def test_the_budget_is_spent_by_a_devices_share_of_the_rounds(stated, sampled, participations):
    settings = PrivacySettings(epsilon=2, clip=1, participations=stated)
    budget = privacy.budget_for(opening(sampled, 100), None, settings, rounds=30)
    assert (budget.participations, budget.divisor) == (participations, sampled)
    assert delta_by_integration(2, participations, budget.noise) == pytest.approx(1e-5, rel=1e-3)


@pytest.mark.parametrize(("sampled", "divisor"), [(5, 10), (50, 50)])
def test_later_rounds_keep_the_noise_and_never_lower_the_divisor(sampled, divisor):
    settings = PrivacySettings(epsilon=2, clip=1)
    first = privacy.budget_for(opening(10, 100), None, settings, rounds=30)
    later = privacy.budget_for(opening(sampled, 500), first, settings, rounds=30)
    assert later == first.model_copy(update={"divisor": divisor})
