"""What PyTorch's own gradients say of a module: what trains, and whether a file can express it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from fedbus_core.errors import FedbusError

Outputs = Callable[[Any], list[Any]]  # runs a module on the example
STEP = 1e-5  # of a finite difference, in float64


def trained_parameters(torch: Any, module: Any, outputs_of: Outputs) -> list[str]:
    """The names of those that get a gradient, and so of none that is used under `no_grad` alone."""
    with _watching(torch) as watcher:
        steps = list(_backward_steps(outputs_of(module)))
    reached = {id(getattr(step, "variable", None)) for step in steps}
    parameters = module.named_parameters(remove_duplicate=False)
    names = [name for name, parameter in parameters if id(parameter) in reached]
    is_custom = any(isinstance(step, torch.autograd.function.BackwardCFunction) for step in steps)
    if names and (is_custom or watcher.saw_no_grad):
        with suppress(RuntimeError):  # a module that cannot run in float64 is taken on trust
            _check_gradients_are_true(torch, copy.deepcopy(module).double(), names, outputs_of)
    return names


def _backward_steps(outputs: list[Any]) -> Iterator[Any]:
    seen, pending = {None}, [output.grad_fn for output in outputs]
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
            yield step


def _check_gradients_are_true(
    torch: Any, module: Any, names: list[str], outputs_of: Outputs
) -> None:
    """The file holds the forward pass alone, so devices will follow its true gradient."""
    parameters = list(dict.fromkeys(map(module.get_parameter, names)))

    def signs(like: Any, random: Any) -> Any:
        return (torch.rand(like.shape, generator=random) - 0.5).sign().double()

    def total() -> Any:
        random = torch.Generator().manual_seed(0)
        with _watching(torch, ignore_detach=True):  # the file does keep `detach`
            return sum((y * signs(y, random)).sum() for y in outputs_of(module))

    gradients = torch.autograd.grad(before := total(), parameters, materialize_grads=True)
    random, claimed, scale = torch.Generator().manual_seed(1), 0.0, 0.0
    for parameter, gradient in zip(parameters, gradients, strict=True):
        direction = signs(parameter, random)
        parameter.data += STEP * direction
        claimed += float((gradient * direction).sum())
        scale += float(gradient.square().sum())
    if abs(float((total() - before).detach()) / STEP - claimed) > 0.02 * scale**0.5 + 1e-6:
        raise FedbusError(
            "The module changes its gradients with `no_grad` or an autograd.Function, which ONNX "
            "cannot hold. Write that with `detach()`, as in `x + (x.round() - x).detach()`."
        )


def _watching(torch: Any, *, ignore_detach: bool = False) -> Any:
    class Watcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        """Notes whether a tensor with a gradient is used where gradients are off."""

        saw_no_grad = False

        def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if ignore_detach and call in (torch.detach, torch.Tensor.detach):
                return args[0]
            if not torch.is_grad_enabled():
                self.saw_no_grad |= any(getattr(arg, "requires_grad", False) for arg in args)
            return call(*args, **kwargs or {})

    return Watcher()
