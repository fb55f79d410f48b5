"""Strategies that spoil good input, and a cap on the memory that refusing it may take."""

import tracemalloc
from contextlib import contextmanager

from hypothesis import strategies as st

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@st.composite
def damaged(draw, good):
    """`good` with a few bytes overwritten, added or lost, and perhaps cut short."""
    random, data = draw(st.randoms(use_true_random=True)), bytearray(good)
    for _ in range(random.randint(1, 3)):
        at, size = random.randrange(len(good)), random.randint(1, 3)
        new = random.choice([random.randbytes(size), bytes(random.choices(good, k=size)), b""])
        data[at : at + random.choice([0, size, size, size])] = new
    return bytes(data[: random.randrange(len(good))] if random.random() < 0.1 else data)


@st.composite
def with_wrong_value(draw, good):
    """`good` with any value in the place of one of its own, at any depth."""
    if isinstance(good, dict) and good and draw(st.integers(0, 9)):
        key = draw(st.sampled_from(list(good)))
        return good | {key: draw(with_wrong_value(good[key]))}
    if isinstance(good, list | tuple) and good and draw(st.booleans()):
        return [draw(with_wrong_value(good[0])), *good[1:]]
    return draw(VALUES)


@contextmanager
def memory_cap(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()
