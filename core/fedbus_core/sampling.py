"""Ranks and homes: pure functions of ids, so that every server works out the same."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

Keys = NDArray[np.uint64]


def key(text: str) -> int:
    return xxh3_64_intdigest(text.encode())


def ranks(devices: Keys, seed: int, round: int) -> Keys:
    """Each device's place in a round's sample, below 2**52 so that JSON tools keep it exact."""
    return mix(devices ^ np.uint64(key(f"{seed}/{round}"))) >> np.uint64(12)


def at_home(devices: Keys, server: str, servers: Sequence[str]) -> NDArray[np.bool_]:
    """Rendezvous hashing: when a server goes, only its own devices move."""
    if len(servers) == 1:
        return np.full(len(devices), servers[0] == server)
    scores = mix(devices[:, None] ^ np.array([key(name) for name in servers], np.uint64))
    return np.asarray(scores.argmax(axis=1) == servers.index(server))


def mix(x: Keys) -> Keys:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
