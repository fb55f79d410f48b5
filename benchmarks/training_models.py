"""One PyTorch model of each family, for the training benchmark and, made narrow, for the tests."""

import torch
from torch import nn


def mlp(inputs=784, hidden=200, classes=10):
    return nn.Sequential(
        nn.Linear(inputs, hidden),
        nn.ReLU(),
        nn.Linear(hidden, hidden),
        nn.ReLU(),
        nn.Linear(hidden, classes),
    )


def autoencoder(inputs=64, hidden=32):
    return nn.Sequential(
        nn.Linear(inputs, hidden),
        nn.Tanh(),
        nn.Linear(hidden, hidden // 4),
        nn.Linear(hidden // 4, hidden),
        nn.Tanh(),
        nn.Linear(hidden, inputs),
    )


def cnn1d(channels=6, width=32, classes=7):
    return nn.Sequential(
        nn.Conv1d(channels, width, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool1d(2),
        nn.Conv1d(width, 2 * width, 5, padding=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(2 * width, classes),
    )


def cnn2d(side=28, width=32, classes=10, norm=lambda channels: nn.Identity()):
    return nn.Sequential(
        nn.Conv2d(1, width, 5, padding=2),
        norm(width),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(width, 2 * width, 5, padding=2),
        norm(2 * width),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(2 * width * (side // 4) ** 2, 4 * width),
        nn.ReLU(),
        nn.Linear(4 * width, classes),
    )


def group_norm(channels):
    return nn.GroupNorm(2, channels)


def _conv_norm(inputs, outputs, kernel, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def _head(inputs, classes):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)]


class Residual(nn.Module):
    def __init__(self, layers, shortcut=()):
        super().__init__()
        self.layers, self.shortcut = nn.Sequential(*layers), nn.Sequential(*shortcut)

    def forward(self, x):
        return self.layers(x) + self.shortcut(x)


def resnet18(width=64, classes=10):
    layers = [*_conv_norm(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    inputs = width
    for factor in (1, 1, 2, 2, 4, 4, 8, 8):
        outputs = factor * width
        stride = outputs // inputs
        block = [*_conv_norm(inputs, outputs, 3, stride), nn.ReLU()]
        block += _conv_norm(outputs, outputs, 3)
        shortcut = _conv_norm(inputs, outputs, 1, stride) if stride > 1 else ()
        layers += [Residual(block, shortcut), nn.ReLU()]
        inputs = outputs
    return nn.Sequential(*layers, *_head(inputs, classes))


class SqueezeExcite(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, channels // 4, 1),
            nn.ReLU(),
            nn.Conv2d(channels // 4, channels, 1),
            nn.Hardsigmoid(),
        )

    def forward(self, x):
        return x * self.gate(x)


# MobileNetV3-Small: kernel, expanded channels, outputs, squeeze and excite, stride.
MOBILENET = [
    (3, 16, 16, True, 2),
    (3, 72, 24, False, 2),
    (3, 88, 24, False, 1),
    (5, 96, 40, True, 2),
    (5, 240, 40, True, 1),
    (5, 240, 40, True, 1),
    (5, 120, 48, True, 1),
    (5, 144, 48, True, 1),
    (5, 288, 96, True, 2),
    (5, 576, 96, True, 1),
    (5, 576, 96, True, 1),
]


def mobilenet(blocks=MOBILENET, classes=10):
    """With version 2's ReLU6 in the early blocks, so that one model has the ops of both."""
    layers, inputs = [*_conv_norm(3, 16, 3, 2), nn.Hardswish()], 16
    for kernel, wide, outputs, excite, stride in blocks:
        activation = nn.ReLU6 if kernel == 3 else nn.Hardswish
        block = [*_conv_norm(inputs, wide, 1), activation()] if wide != inputs else []
        block += [*_conv_norm(wide, wide, kernel, stride, groups=wide), activation()]
        block += [SqueezeExcite(wide)] if excite else []
        block += _conv_norm(wide, outputs, 1)
        layers += [Residual(block)] if (stride, inputs) == (1, outputs) else block
        inputs = outputs
    layers += [*_conv_norm(inputs, 6 * inputs, 1), nn.Hardswish()]
    return nn.Sequential(*layers, *_head(6 * inputs, classes))


class Recurrent(nn.Module):
    def __init__(self, kind, inputs=6, hidden=64, classes=7, **options):
        super().__init__()
        self.layers = kind(inputs, hidden, batch_first=True, **options)
        self.head = nn.Linear(hidden * (1 + self.layers.bidirectional), classes)

    def forward(self, x):
        return self.head(self.layers(x)[0][:, -1])


class BagOfWords(nn.Module):
    def __init__(self, words=5000, size=32, classes=4):
        super().__init__()
        self.embedding = nn.Embedding(words, size, padding_idx=0)
        self.head = nn.Linear(size, classes)

    def forward(self, x):
        return self.head(self.embedding(x).mean(1))


class Transformer(nn.Module):
    def __init__(self, words=1000, length=32, size=64, layers=2, classes=4, dropout=0.1):
        super().__init__()
        self.embedding = nn.Embedding(words, size)
        self.register_buffer("positions", torch.randn(length, size))
        layer = nn.TransformerEncoderLayer(size, 4, 2 * size, dropout, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(size, classes)

    def forward(self, x):
        return self.head(self.encoder(self.embedding(x) + self.positions).mean(1))
