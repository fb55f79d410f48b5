"""Exports an untrained network for bursts of vibration."""

import torch
from torch import nn

import fedbus

torch.manual_seed(0)
network = nn.Sequential(
    nn.Conv1d(2, 16, kernel_size=5),
    nn.BatchNorm1d(16),
    nn.ReLU(),
    nn.Conv1d(16, 16, kernel_size=3),
    nn.ReLU(),
    nn.AdaptiveAvgPool1d(1),
    nn.Flatten(),
    nn.Dropout(0.1),
    nn.Linear(16, 3),
)
fedbus.export_torch(network, torch.randn(2, 2, 32), "model.onnx")  # batch, features, window
