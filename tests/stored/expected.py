"""The pinned jobs' models and privacy, worked out from the papers with none of Fedbus's code."""

import math

import numpy as np

from tests.stored.fleets import PUMPS
from tests.stored.trainer import INITIAL, examples, step


def delta(w, device, round):
    return step(w, device, round).astype(np.float64) - w


def mean_delta(w, devices, round):
    deltas = [delta(w, device, round) for device in devices]
    return np.average(deltas, axis=0, weights=[examples(device) for device in devices])


def fedavg(devices, rounds):
    w = INITIAL
    for round in range(1, rounds + 1):
        w = w + mean_delta(w, devices, round)
    return w


def fedadam(devices, rounds, rate=0.1, beta1=0.9, beta2=0.99, tau=0.001):
    """As in Adaptive Federated Optimization (Reddi et al. 2021)."""
    w, first, second = INITIAL, 0, tau**2
    for round in range(1, rounds + 1):
        change = mean_delta(w, devices, round)
        first = beta1 * first + (1 - beta1) * change
        second = beta2 * second + (1 - beta2) * change**2
        w = w + rate * first / (np.sqrt(second) + tau)
    return w


def fair_share(rounds):
    """Two devices count in each round. The third's first update comes two rounds late.

    From round 3 on that update has its usual weight, which then shrinks by a third in each round.
    """
    *fast, slow = PUMPS
    w, late = fedavg(fast, 2), delta(INITIAL, slow, 1)
    fresh_weight = sum(map(examples, fast))
    for round in range(3, rounds + 1):
        weights = fresh_weight, examples(slow) * (2 / 3) ** (round - 3)
        w = w + np.average([mean_delta(w, fast, round), late], axis=0, weights=weights)
    return w


def epsilon(spent, participations, budget, delta=1e-5):
    """After `spent` rounds of a Gaussian mechanism that uses up `budget` in `participations`."""

    def delta_of(epsilon, mu):  # Balle and Wang 2018
        tails = [math.erfc((epsilon / mu + side * mu / 2) / math.sqrt(2)) / 2 for side in (-1, 1)]
        return tails[0] - math.exp(epsilon) * tails[1]

    mu = root(lambda mu: delta_of(budget, mu) - delta) * math.sqrt(spent / participations)
    return root(lambda epsilon: delta - delta_of(epsilon, mu))


def root(rising, low=0.0, high=50.0):
    while high - low > 1e-9:
        middle = (low + high) / 2
        low, high = (low, middle) if rising(middle) > 0 else (middle, high)
    return high
