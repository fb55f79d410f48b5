"""The user's own `train` function, and the `evaluate` beside it, as a trainer."""

import importlib.util
import itertools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedbus_core.brief import Brief
from fedbus_core.errors import DeviceError, FedbusError
from fedbus_core.task import BY_EXAMPLES, Result, Scores, Task
from fedbus_core.tensors.weights import Weights

_copies = itertools.count()


@dataclass
class CustomTrainer:
    """Adapts the user's `train` and `evaluate` functions to the `Trainer` protocol."""

    train_function: Callable[[Weights, Task], Result]
    evaluate_function: Callable[[Weights, Task], Mapping[str, Any] | None] | None = None

    @classmethod
    def load(cls, spec: str) -> "CustomTrainer":
        """From `FILE.py:NAME`. Each call runs the file anew, so that devices share no globals."""
        file, name = (spec, "train") if spec.endswith(".py") else spec.rpartition(":")[::2]
        path = Path(file).expanduser()
        if path.suffix != ".py" or not path.is_file():
            raise FedbusError(f"There is no trainer file {file or spec}. Give it as FILE.py:NAME.")
        module_spec = importlib.util.spec_from_file_location(f"fedbus_own_{next(_copies)}", path)
        assert module_spec and module_spec.loader
        module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
        if (folder := str(path.resolve().parent)) not in sys.path:
            sys.path.append(folder)  # so that it can import the files beside it
        try:
            module_spec.loader.exec_module(module)
        except Exception as error:
            raise FedbusError(f"{path} fails to load: {type(error).__name__}: {error}") from error
        if not callable(function := getattr(module, name, None)):
            raise FedbusError(f"{path} has no function {name!r}. Give the trainer as FILE.py:NAME.")
        return cls(function, getattr(module, "evaluate", None))

    def train(self, brief: Brief, weights: Weights, task: Task) -> Result:
        result = self.train_function(weights, task)
        if not isinstance(result, Result) or not isinstance(result.weights, Mapping):
            raise DeviceError(
                "wrong_result",
                f"The trainer returned {type(result).__name__}. Return a fedbus.Result, with "
                "`weights` as a dict of arrays.",
            )
        return result

    def score(self, brief: Brief, weights: Weights, task: Task) -> Scores:
        if self.evaluate_function is None:
            return {}
        metrics = self.evaluate_function({name: w.copy() for name, w in weights.items()}, task)
        if not isinstance(metrics, Mapping | None):
            kind = type(metrics).__name__
            raise DeviceError("wrong_result", f"`evaluate` returned {kind}, not a dict of numbers.")
        return {name: (value, BY_EXAMPLES) for name, value in (metrics or {}).items()}
