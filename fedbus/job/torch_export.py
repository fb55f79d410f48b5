"""Exports a PyTorch module so that it trains on devices as it would in PyTorch."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx import ModelProto

from fedbus.job.model_files import replacing
from fedbus.job.torch_gradients import trained_parameters
from fedbus.job.torch_noise import exportable_noise
from fedbus_core.errors import FedbusError
from fedbus_core.onnx.session import open_session
from fedbus_model.graph import DETACH, EVAL_MODE
from fedbus_model.probing import cause
from fedbus_model.reading import NOTES
from fedbus_model.repairs.noise import switch_noise_off
from fedbus_model.writing import OPSET


def export_torch(
    module: Any,
    example: Any,
    path: str | os.PathLike[str],
    *,
    output_names: Sequence[str] | None = None,
) -> None:
    """Write `module` as an ONNX file with a free batch size. `example` is a batch of its input.

    For several inputs, `example` is a tuple of batches, or a dict by the arguments' names. Outputs
    are named by `output_names`, or else by the keys of a dict that the module returns.

    Dropout, BatchNorm and the names of `state_dict()` are kept, and a parameter without
    `requires_grad` does not train. The file is an ordinary inference model; `module` is unchanged.
    """
    try:
        import onnxscript  # noqa: F401
        import torch
    except ImportError as error:
        raise FedbusError(
            f"export_torch needs {error.name}: pip install torch onnxscript"
        ) from error

    module, call = copy.deepcopy(module).cpu().float(), _Arguments.of(torch, example)
    with torch.enable_grad(), exportable_noise(torch, at_mean=True):
        returned = call.to(module.eval())
        expected = _tensors(torch, returned)
        parameters = trained_parameters(torch, module, lambda own: _tensors(torch, call.to(own)))
    names = list(output_names or _own_names(returned, len(expected)))
    if output_names and not len(expected) == len(names) == len(set(names)):
        raise FedbusError(f"The module has {len(expected)} outputs. Give a name to each.")

    model = _export(torch, module.train(), call, names)  # only in training does Dropout show
    _keep_training_behaviour(model)
    notes = {"parameters": parameters, "padding_rows": _padding_rows(torch, module)}
    model.metadata_props.add(key=NOTES, value=json.dumps(notes))
    data = model.SerializeToString()
    batches = [batch.numpy() for batch in (*call.by_place, *call.by_name.values())]
    try:
        feed = dict(zip((info.name for info in model.graph.input), batches, strict=True))
        outputs = open_session(data).run(None, feed)
    except Exception as error:  # onnxruntime's errors share no base class
        raise FedbusError(f"onnxruntime cannot run the exported model: {cause(error)}") from error
    for output, wanted in zip(outputs, expected, strict=False):
        if output.shape != wanted.shape or not torch.allclose(
            torch.tensor(output).float(), wanted.detach().float(), 1e-2, 1e-3, True
        ):
            raise FedbusError(
                "The exported model predicts otherwise than the module does in eval mode. Only "
                "Dropout, BatchNorm and Gaussian noise may differ in training; remove other noise "
                "and uses of self.training."
            )
    with replacing(Path(path)) as file:
        file.write(data)


@dataclass(frozen=True)
class _Arguments:
    """A module's inputs as batches of two, since the exporter would take a size of 1 as fixed."""

    by_place: tuple[Any, ...]
    by_name: dict[str, Any]

    @classmethod
    def of(cls, torch: Any, example: Any) -> "_Arguments":
        def pair(given: Any) -> Any:
            try:
                batch = torch.as_tensor(given).detach().cpu()
                batch = torch.stack([batch[0], batch[-1]])
            except (IndexError, RuntimeError, TypeError, ValueError) as error:
                raise FedbusError(
                    "export_torch needs a batch of each input as its example, such as x[:2] or "
                    "(ids[:2], mask[:2])."
                ) from error
            return batch.float() if batch.is_floating_point() else batch

        if isinstance(example, Mapping):
            return cls((), {name: pair(given) for name, given in example.items()})
        return cls(tuple(map(pair, example if isinstance(example, tuple) else [example])), {})

    def to(self, module: Any) -> Any:
        """What the module returns for them, in the precision of its own parameters."""
        is_double = any(own.element_size() == 8 for own in module.parameters())

        def cast(batch: Any) -> Any:
            return batch.double() if is_double and batch.is_floating_point() else batch.clone()

        by_name = {name: cast(batch) for name, batch in self.by_name.items()}
        return module(*map(cast, self.by_place), **by_name)


def _tensors(torch: Any, returned: Any) -> list[Any]:
    """In the exporter's order."""
    leaves = torch.utils._pytree.tree_leaves(returned)
    if not (tensors := [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]):
        raise FedbusError("The module must return a tensor, or a tuple or dict of tensors.")
    return tensors


def _own_names(returned: Any, count: int) -> list[str]:
    fields = returned._asdict() if hasattr(returned, "_asdict") else returned
    if not isinstance(fields, Mapping):
        return []
    names = [str(name) for name, value in fields.items() if value is not None]
    return names if len(names) == count else []


def _padding_rows(torch: Any, module: Any) -> dict[str, int]:
    """By every name of each table, since the file has a tied one under any of them."""
    rows = {
        layer.weight: layer.padding_idx
        for layer in module.modules()
        if isinstance(layer, torch.nn.Embedding) and layer.padding_idx is not None
    }
    named = module.named_parameters(remove_duplicate=False)
    return {name: rows[tensor] for name, tensor in named if tensor in rows}


def _export(torch: Any, module: Any, call: _Arguments, output_names: list[str]) -> ModelProto:
    free = torch.export.ShapesCollection()
    for batch in *call.by_place, *call.by_name.values():
        free[batch] = {0: torch.export.Dim.DYNAMIC}
    logger = logging.getLogger("torch.onnx")
    distribution = torch.distributions.Distribution
    level, validates = logger.level, distribution._validate_args
    logger.setLevel(logging.ERROR)
    distribution.set_default_validate_args(False)  # the exporter cannot follow checks of values
    try:
        with warnings.catch_warnings(action="ignore"), exportable_noise(torch, at_mean=False):
            model: ModelProto = torch.onnx.export(
                module,
                call.by_place,
                kwargs=call.by_name,
                output_names=output_names or None,
                dynamo=True,
                optimize=False,  # it would merge equal tensors and fold BatchNorm into Conv
                opset_version=OPSET,
                dynamic_shapes=free.dynamic_shapes(module, call.by_place, call.by_name),
                verbose=False,
            ).model_proto
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise FedbusError(
            f"PyTorch cannot export the module with a free batch: {reason}"
        ) from error
    finally:
        logger.setLevel(level)
        distribution.set_default_validate_args(validates)
    return model


def _keep_training_behaviour(model: ModelProto) -> None:
    """Makes an inference model of it, with marks on what differs in training."""
    for node in model.graph.node:
        notes = {entry.key: entry.value for entry in node.metadata_props}
        source = notes.get("pkg.torch.onnx.fx_node", "")
        del node.metadata_props[:]  # stack traces, with the paths of the user's machine
        if node.op_type == "Dropout":
            del node.input[2:]
        elif node.op_type == "Identity" and "aten.detach" in source:
            node.name = DETACH + node.name
        elif node.op_type == "BatchNormalization" and "no_training.default" in source:
            node.name = EVAL_MODE + node.name
    switch_noise_off(model.graph)
