"""The user's own `train` function, and the `evaluate` beside it, as a trainer."""

import importlib.util
import itertools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

from fedbus_core.brief import Brief
from fedbus_core.errors import DeviceError, FedbusError
from fedbus_core.metrics.scored import BY_EXAMPLES, Scored
from fedbus_core.task import Result, Task
from fedbus_core.tensors.weights import Weights
from fedbus_edge_client.data.arrays import handed_out

T = TypeVar("T")

_copies = itertools.count()


@dataclass
class CustomTrainer:
    """Adapts the user's `train` and `evaluate` functions to the `Trainer` protocol."""

    train_function: Callable[[Weights, Task], Result]
    evaluate_function: Callable[[Weights, Task], Scored | Mapping[str, Any] | None] | None = None
    # What `load_data` last handed each device, for a trainer that loads once and keeps the arrays.
    _held_out: dict[str, int] = field(default_factory=dict, init=False)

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
        result = self._call(self.train_function, weights, task)
        if not isinstance(result, Result) or not isinstance(result.weights, Mapping):
            raise DeviceError(
                "wrong_result",
                f"The trainer returned {type(result).__name__}. Return a fedbus.Result, with "
                "`weights` as a dict of arrays.",
            )
        return result

    def score(self, brief: Brief, weights: Weights, task: Task) -> Scored:
        if self.evaluate_function is None:
            return Scored(examples=None)
        copies = {name: array.copy() for name, array in weights.items()}
        returned = self._call(self.evaluate_function, copies, task)
        if isinstance(returned, Scored):
            return returned
        if not isinstance(returned, Mapping | None):
            raise DeviceError(
                "wrong_result",
                f"`evaluate` returned {type(returned).__name__}. Return a dict of numbers, or the "
                "result of `fedbus.score`.",
            )
        metrics = dict(returned or {})
        # With nothing held out for it by `load_data`, `evaluate` has scored examples of its own.
        examples = metrics.pop("examples", self._held_out.get(task.device) or None)
        if examples is not None:
            examples = count_of(examples)
        if not metrics or examples == 0:
            return Scored()
        weight = BY_EXAMPLES if examples is None else float(examples)
        return Scored({name: (value, weight) for name, value in metrics.items()}, examples)

    def _call(self, function: Callable[[Weights, Task], T], weights: Weights, task: Task) -> T:
        handed: dict[Path, int] = {}
        token = handed_out.set(handed)
        try:
            return function(weights, task)
        finally:
            handed_out.reset(token)
            if handed:
                self._held_out[task.device] = sum(handed.values())


def count_of(examples: Any) -> int:
    """The `examples` that a trainer has returned."""
    whole = isinstance(examples, Integral) or (
        isinstance(examples, float) and examples.is_integer()
    )
    if not whole or examples < 0:
        raise DeviceError("wrong_result", f"`examples` is {examples!r}, not a count.")
    return min(int(examples), 2**62)
