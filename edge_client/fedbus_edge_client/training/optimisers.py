"""A device's optimisers. They change one flat vector in place, by PyTorch's formulas."""

import math

import numpy as np
from numpy.typing import NDArray

from fedbus_core.settings.train import TrainSettings
from fedbus_core.tensors.weights import BLOCK

Vector = NDArray[np.float32]
BETAS, EPSILON = (0.9, 0.999), 1e-8  # Adam's


class Optimiser:
    """SGD or Adam, with weight decay and FedProx's term, on one flat vector of weights.

    Before each step, `gradient` must hold `gain` times the loss's gradient. The step overwrites it.
    For SGD the gain is the learning rate, so that a plain step is one subtraction.
    """

    def __init__(self, settings: TrainSettings, weights: Vector, gradient: Vector) -> None:
        self._settings, self._weights, self._gradient = settings, weights, gradient
        self._is_adam = settings.optimizer == "adam"
        self.gain = 1.0 if self._is_adam else settings.learning_rate
        self._steps = 0
        self._start = weights.copy() if settings.proximal else weights[:0]
        self._mean = np.zeros(len(weights) if self._is_adam or settings.momentum else 0, np.float32)
        self._square = np.zeros(len(weights) if self._is_adam else 0, np.float32)
        is_plain = not (len(self._mean) or settings.weight_decay or settings.proximal)
        size = len(weights) if is_plain else BLOCK
        self._blocks = [slice(at, at + size) for at in range(0, len(weights), size)]

    def step(self) -> None:
        settings = self._settings
        self._steps += 1
        for block in self._blocks:
            weights, change = self._weights[block], self._gradient[block]
            if settings.weight_decay:
                change += self.gain * settings.weight_decay * weights
            if settings.proximal:  # FedProx (Li et al., arXiv 1812.06127)
                change += self.gain * settings.proximal * (weights - self._start[block])
            if self._is_adam:
                self._adam(change, self._mean[block], self._square[block])
            elif settings.momentum:
                velocity = self._mean[block]
                velocity *= settings.momentum
                velocity += change
                change = velocity
            weights -= change

    def _adam(self, change: Vector, mean: Vector, square: Vector) -> None:
        """Turns the gradient into the step. The sums leave out their factors of 1 - beta."""
        first, second = BETAS
        mean *= first
        mean += change
        square *= second
        change *= change
        square += change
        root = math.sqrt((1 - second**self._steps) / (1 - second))
        np.sqrt(square, out=change)
        change += EPSILON * root
        np.divide(mean, change, out=change)
        change *= self._settings.learning_rate * root * (1 - first) / (1 - first**self._steps)
