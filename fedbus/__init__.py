"""Federated learning for IoT fleets over MQTT."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedbus.client.fleet import connect
    from fedbus.job.torch_export import export_torch
    from fedbus.prediction import predict
    from fedbus.runner.run import run
    from fedbus_core.errors import FedbusError
    from fedbus_core.task import Result, Task
    from fedbus_edge_client.data.arrays import load_data
    from fedbus_edge_client.training.metrics import score

__all__ = [
    "FedbusError",
    "Result",
    "Task",
    "connect",
    "export_torch",
    "load_data",
    "predict",
    "run",
    "score",
]

# Imported on first use, so that a command or a device loads only what it needs.
_HOMES = {
    "FedbusError": "fedbus_core.errors",
    "Result": "fedbus_core.task",
    "Task": "fedbus_core.task",
    "connect": "fedbus.client.fleet",
    "export_torch": "fedbus.job.torch_export",
    "load_data": "fedbus_edge_client.data.arrays",
    "predict": "fedbus.prediction",
    "run": "fedbus.runner.run",
    "score": "fedbus_edge_client.training.metrics",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedbus' has no attribute {name!r}")
    if name in ("connect", "run"):
        import_module("fedbus.system").require_posix()
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value
