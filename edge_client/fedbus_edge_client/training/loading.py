"""From what the user gives as `--trainer` to a trainer."""

import importlib.util
import inspect
import itertools
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from fedbus_core.errors import FedbusError
from fedbus_edge_client.training.custom_trainer import CustomTrainer
from fedbus_edge_client.training.flower_trainer import FlowerTrainer, can_make, is_flower_source

OwnTrainer = CustomTrainer | FlowerTrainer

_copies = itertools.count()


def load_trainer(
    spec: str, state: Path | None = None, node_config: Mapping[str, Any] | None = None
) -> OwnTrainer:
    """From `FILE.py:NAME`. Each call runs the file anew, so that devices share no globals."""
    file, name = (spec, "train") if spec.endswith(".py") else spec.rpartition(":")[::2]
    path = Path(file).expanduser()
    if path.suffix != ".py" or not path.is_file():
        raise FedbusError(f"There is no trainer file {file or spec}. Give it as FILE.py:NAME.")
    module = _run_file(path)
    if not callable(source := getattr(module, name, None)) and not is_flower_source(source):
        raise FedbusError(f"{path} has no function {name!r}. Give the trainer as FILE.py:NAME.")
    return trainer_of(source, getattr(module, "evaluate", None), state, node_config)


def trainer_of(
    source: Any, evaluate: Any, state: Path | None, node_config: Mapping[str, Any] | None
) -> OwnTrainer:
    """`source` is a training function or a Flower client. The folder `state` is made for it."""
    if type(source).__name__ == "ClientApp":
        raise FedbusError("Fedbus runs no ClientApp. Give its client_fn, as FILE.py:client_fn.")
    if state:
        try:
            state.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise FedbusError(f"Cannot make the trainer's {state}: {error.strerror}.") from None
    if not is_flower_source(source):
        return CustomTrainer(source, evaluate, state)
    if inspect.isclass(source) and not can_make(source):
        raise FedbusError(
            f"Fedbus cannot know the arguments of {source.__name__}{inspect.signature(source)}"
            ". Give a function client_fn(context) that makes the client."
        )
    return FlowerTrainer(source, state, node_config or {})


def _run_file(path: Path) -> ModuleType:
    """It can import the files beside it, and the package that it is in."""
    folder = path.resolve().parent
    packages = list(itertools.takewhile(_is_package, (folder, *folder.parents)))
    name = ".".join([*(package.name for package in packages[::-1]), f"fedbus_own_{next(_copies)}"])
    roots = [folder, *(package.parent for package in packages[-1:])]
    sys.path += [str(root) for root in roots if str(root) not in sys.path]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise FedbusError(f"{path} fails to load: {type(error).__name__}: {error}") from error
    return module


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()
