"""The axes beside the batch that a file leaves free, and the sizes that a job gives them."""

from fedbus_core.errors import FedbusError
from fedbus_core.settings.data import DataSettings
from fedbus_core.settings.job import Job
from fedbus_model.graph import Edge, Network


def free_axes(network: Network) -> list[str]:
    """The names that the file gives its inputs' free axes, other than the batch."""
    names = (
        name
        for x in network.inputs
        for name, size in zip(_names(network, x), x.shape[1:], strict=True)
        if name and not size
    )
    return list(dict.fromkeys(names))


def fix_free_axes(network: Network, job: Job) -> None:
    sizes, names = job.model.axis_sizes, free_axes(network)
    if unknown := sorted(sizes.keys() - set(names)):
        raise FedbusError(
            f"[model] axis_sizes names {unknown[0]!r}. Beside the batch, the model's free axes "
            f"are: {', '.join(names) or 'none'}."
        )
    for x in network.inputs:
        axes = zip(_names(network, x), x.shape[1:], strict=True)
        x.shape = (None, *(sizes.get(name, size) for name, size in axes))
    if not network.other_inputs:
        _fix_from_data(network.input, job.data)


def _names(network: Network, x: Edge) -> list[str]:
    return [dim.dim_param for dim in network.types[x.name].type.tensor_type.shape.dim[1:]]


def _fix_from_data(x: Edge, data: DataSettings) -> None:
    """If the input has one free axis beside the batch, sets its size from the job's [data]."""
    if x.shape[1:].count(None) != 1:
        return
    if x.rank == 3 and data.window:
        x.shape = (None, *(size or data.window for size in x.shape[1:]))
    elif x.rank == 2 and data.features:
        x.shape = (None, len(data.features) * (data.window or 1))
