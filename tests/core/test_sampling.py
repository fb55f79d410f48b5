"""The sample is held to what a fair draw would give, by statistics that know nothing of hashes."""

import numpy as np
import pytest

from fedbus_core import sampling

DEVICES, CHOSEN, ROUNDS = 200, 20, 2000
NAMES = {"numbered": "d{}", "long prefix": "factory-7.line-3.sensor-{:06}"}


def keys(count, pattern="d{}"):
    return np.array([sampling.key(pattern.format(n)) for n in range(count)], np.uint64)


def samples(devices, draws):
    """A row for each (seed, round), with 1 for the devices of the lowest ranks."""
    ranks = np.array([sampling.ranks(devices, seed, round) for seed, round in draws])
    return (ranks.argsort(axis=1).argsort(axis=1) < CHOSEN).astype(float)


def assert_chi_square(statistic, freedom):
    """Within four standard deviations, by Wilson and Hilferty's cube root. Too even fails too."""
    variance = 2 / (9 * freedom)
    assert abs((statistic / freedom) ** (1 / 3) - (1 - variance)) < 4 * variance**0.5


def assert_even(counts):
    counts = np.ravel(counts)
    assert_chi_square(((counts - counts.mean()) ** 2).sum() / counts.mean(), len(counts) - 1)


@pytest.fixture(scope="module", params=["rounds", "seeds"])
def draws(request):
    return [(0, n) if request.param == "rounds" else (n, 1) for n in range(ROUNDS)]


@pytest.fixture(scope="module", params=NAMES)
def chosen(request, draws):
    return samples(keys(DEVICES, NAMES[request.param]), draws)


def test_every_device_is_chosen_equally_often(chosen):
    share = CHOSEN / DEVICES
    deviations = (chosen.sum(axis=0) - ROUNDS * share) ** 2 / (ROUNDS * share * (1 - share))
    assert_chi_square(deviations.sum() * (DEVICES - 1) / DEVICES, DEVICES - 1)


def test_no_two_devices_are_chosen_together_more_than_chance_has_it(chosen):
    pairs = np.corrcoef(chosen.T)[np.triu_indices(DEVICES, 1)]
    # In a sample of a fixed size, one device's place is one less for the others.
    scores = (pairs + 1 / (DEVICES - 1)) * ROUNDS**0.5
    assert_chi_square((scores**2).sum(), len(scores) - DEVICES)
    assert abs(scores).max() < 6


def test_one_sample_says_nothing_of_the_next(chosen):
    again, share = (chosen[1:] * chosen[:-1]).sum(axis=1), CHOSEN / DEVICES
    variance = CHOSEN * share * (1 - share) * (DEVICES - CHOSEN) / (DEVICES - 1)  # hypergeometric
    assert abs(again.mean() - CHOSEN * share) < 4 * (variance / len(again)) ** 0.5


def test_ranks_fill_their_range_evenly():
    bins = np.bincount((sampling.ranks(keys(20_000), 0, 1) // np.uint64(2**46)).astype(int))
    assert len(bins) == 64
    assert_even(bins)


def homes(devices, servers):
    at_home = np.array([sampling.at_home(devices, server, servers) for server in servers])
    assert (at_home.sum(axis=0) == 1).all()
    return np.array(servers)[at_home.argmax(axis=0)]


@pytest.mark.parametrize("count", [2, 3, 7])
def test_homes_are_balanced_at_every_rank(count):
    devices, servers = keys(20_000), [f"s{n}" for n in range(count)]
    home, sixteenth = homes(devices, servers), sampling.ranks(devices, 0, 1) // np.uint64(2**48)
    assert_even([np.bincount(sixteenth[home == server].astype(int)) for server in servers])


def test_when_a_server_goes_only_its_devices_move_and_they_spread_evenly():
    devices, servers = keys(20_000), [f"s{n}" for n in range(8)]
    before, after = homes(devices, servers), homes(devices, servers[:0:-1])
    assert ((before != after) == (before == "s0")).all()
    assert_even([(after[before == "s0"] == server).sum() for server in servers[1:]])
