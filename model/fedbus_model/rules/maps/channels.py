"""Sums and factors for each channel of a tensor [batch, channels, ...], in one pass each."""

from fedbus_model.graph import Edge, op
from fedbus_model.rules.maps.transposes import PLACES_FIRST, places_first
from fedbus_model.rules.shapes import column_sums, fixed, flip

LONG_ROW = 1024  # numbers, from which a matrix product for each row is worth starting


def channel_sums(maps: Edge) -> Edge:
    if PLACES_FIRST in maps.layouts:
        return column_sums(places_first(maps)).reshape(-1, *fixed(maps, [1])).sum([0])
    return maps.reshape(0, 0, -1).sum([0, 2])


def channel_products(a: Edge, b: Edge, length: int) -> Edge:
    """The `channel_sums` of a * b, whose rows are at least `length` long."""
    if length < LONG_ROW:
        return channel_sums(a * b)
    return channel_sums(a.reshape(0, 0, 1, -1) @ flip(b.reshape(0, 0, 1, -1), 4))


def scale_and_shift(maps: Edge, scale: Edge, shift: Edge) -> Edge:
    """maps * scale + shift. No other op does both at once."""
    sizes = op("Shape", scale)
    mean, variance = op("Expand", 0, sizes), op("Expand", 1, sizes)
    return op("BatchNormalization", maps, scale, shift, mean, variance, epsilon=0.0)
