"""Builds PyTorch's random functions from the two that a finished model can switch off."""

from typing import Any


def exportable_noise(torch: Any, *, at_mean: bool) -> Any:
    """A context in which noise comes from plain Dropout or from `randn_like`.

    Channel dropout and stochastic depth would otherwise export as random ops that stay on. With
    `at_mean`, all noise is its mean, as it is in the exported model.
    """
    functional = torch.nn.functional
    by_channel = functional.dropout1d, functional.dropout2d, functional.dropout3d

    def normal(mean: Any, std: Any = 1.0, **_: Any) -> Any:
        like = mean + std
        return mean + std * (torch.zeros_like if at_mean else torch.randn_like)(like)

    def bernoulli(x: Any, p: float = 0.5, **_: Any) -> Any:
        return x.copy_(functional.dropout(torch.ones_like(x), 1 - p, not at_mean) * p)

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        """Intercepts the calls to random functions."""

        def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
            if call in by_channel:
                x = args[0]
                ones = x.new_ones(*x.shape[:2], *[1] * (x.ndim - 2))
                return x * functional.dropout(ones, kwargs["p"], kwargs["training"])
            if call is torch.normal and tensors:
                return normal(*args, **kwargs)
            if call is torch.Tensor.bernoulli_ and len(tensors) == 1:
                return bernoulli(*args, **kwargs)
            if at_mean and call is torch.Tensor.normal_:
                return args[0].fill_(args[1] if args[1:] else kwargs.get("mean", 0))
            result = call(*args, **kwargs)
            return result.zero_() if at_mean and call in (torch.randn, torch.randn_like) else result

    return Mode()
