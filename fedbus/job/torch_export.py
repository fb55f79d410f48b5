"""Exports a PyTorch module so that it trains on devices as it would in PyTorch."""

import copy
import json
import logging
import os
import warnings
from pathlib import Path
from typing import Any

from fedbus.job.model_files import replacing
from fedbus_core.errors import FedbusError
from fedbus_core.onnx.session import open_session
from fedbus_model.probing import cause
from fedbus_model.reading import NOTES
from fedbus_model.writing import OPSET


def export_torch(module: Any, example: Any, path: str | os.PathLike[str]) -> None:
    """Write `module` as an ONNX file with a free batch size. `example` is a batch of its input.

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

    module = copy.deepcopy(module).cpu()
    example = torch.as_tensor(example).cpu()
    if example.is_floating_point():
        example = example.float()
    if not example.ndim or not len(example):
        raise FedbusError("export_torch needs a batch as its example, such as x[:2].")
    batch = torch.cat([example[:1], example[-1:]])  # the exporter would take a size of 1 as fixed

    with torch.no_grad():
        expected = module.eval()(batch)
    expected = expected[0] if isinstance(expected, tuple | list) else expected
    if not isinstance(expected, torch.Tensor):
        raise FedbusError("The module must return a tensor, or a tuple that begins with one.")
    module.train()  # only then does it show its Dropout to the exporter

    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), _plain_channel_dropout(torch):
            model = torch.onnx.export(
                module,
                (batch,),
                dynamo=True,
                optimize=False,  # it would merge equal tensors and fold BatchNorm into Conv
                opset_version=OPSET,
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
                verbose=False,
            ).model_proto
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise FedbusError(
            f"PyTorch cannot export the module with a free batch: {reason}"
        ) from error
    finally:
        logger.setLevel(level)

    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the user's machine
        if node.op_type == "Dropout":
            del node.input[2:]
    parameters = module.named_parameters(remove_duplicate=False)
    notes = {
        "parameters": [name for name, parameter in parameters if parameter.requires_grad],
        "padding_rows": {
            f"{name}.weight": layer.padding_idx
            for name, layer in module.named_modules(remove_duplicate=False)
            if isinstance(layer, torch.nn.Embedding) and layer.padding_idx is not None
        },
    }
    model.metadata_props.add(key=NOTES, value=json.dumps(notes))
    data = model.SerializeToString()
    try:
        [output, *_] = open_session(data).run(None, {model.graph.input[0].name: batch.numpy()})
    except Exception as error:  # onnxruntime's errors share no base class
        raise FedbusError(f"onnxruntime cannot run the exported model: {cause(error)}") from error
    if not torch.allclose(torch.from_numpy(output).float(), expected.float(), 1e-2, 1e-3, True):
        raise FedbusError(
            "The exported model predicts otherwise than the module does in eval mode. Only Dropout "
            "and BatchNorm may differ in training; remove other noise and uses of self.training."
        )
    with replacing(Path(path)) as file:
        file.write(data)


def _plain_channel_dropout(torch: Any) -> Any:
    """A context in which Dropout1d, 2d and 3d are built from plain Dropout.

    They would otherwise export as random ops, which would stay on in the finished model.
    """
    functional = torch.nn.functional
    by_channel = functional.dropout1d, functional.dropout2d, functional.dropout3d

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        """Intercepts the calls to channel dropout."""

        def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if call not in by_channel:
                return call(*args, **kwargs or {})
            x = args[0]
            ones = x.new_ones(*x.shape[:2], *[1] * (x.ndim - 2))
            return x * functional.dropout(ones, kwargs["p"], kwargs["training"])

    return Mode()
