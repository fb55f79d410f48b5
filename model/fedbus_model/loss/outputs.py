"""Which of a model's outputs have a loss: those that the job names, or else the likeliest one."""

from dataclasses import dataclass

from fedbus_core.errors import FedbusError
from fedbus_core.settings.model import ModelSettings, OutputLoss
from fedbus_model.graph import Edge, Network, stored_behind
from fedbus_model.probing import FREE_BATCH
from fedbus_model.repairs.free_axes import free_axes


@dataclass(frozen=True)
class JudgedOutput:
    """An output of the model, and the loss that the job puts on it."""

    name: str
    edge: Edge
    loss: OutputLoss
    weight: float = 1


def judged_outputs(network: Network, model: ModelSettings) -> list[JudgedOutput]:
    """The first is the main one. Its target is y, and the usual metrics are about it."""
    outputs = float_outputs(network)
    if not outputs:
        raise FedbusError("The model has no float output. Export it without its final ArgMax.")
    judged: list[JudgedOutput] = []
    for name, loss in (model.losses or {model.output or _likeliest(outputs): model.loss}).items():
        if name not in outputs:
            raise FedbusError(
                f"[model] names the output {name!r}, and the model's outputs of numbers are "
                f"{', '.join(map(repr, outputs))}."
            )
        if loss != "penalty" and outputs[name].shape[:1] != (None,):
            raise FedbusError(
                f"The model's output {name!r} has no row for each example. {FREE_BATCH}"
            )
        has_target = loss != "penalty" and (judged or not model.autoencoder)
        if has_target and None in outputs[name].shape[1:]:
            sizes = ", ".join(f"{axis} = ..." for axis in free_axes(network))
            raise FedbusError(
                f"The size of the model's output {name!r} is not fixed. Add a head that pools it, "
                f"or write under [model]: axis_sizes = {{ {sizes} }}"
            )
        judged.append(JudgedOutput(name, outputs[name], loss, model.loss_weights.get(name, 1)))
    return judged


def note_on_choice(network: Network, model: ModelSettings, chosen: str) -> list[str]:
    others = [repr(name) for name in float_outputs(network) if name != chosen]
    if model.output or model.losses or not others:
        return []
    return [
        f"The loss judges the output {chosen!r}, and not {', '.join(others)}. "
        "[model] output chooses another, and losses gives several a loss."
    ]


def float_outputs(network: Network) -> dict[str, Edge]:
    """The outputs of numbers, by name. They include scikit-learn's map of probabilities."""
    found = {}
    for output in network.outputs:
        edge = output.node.inputs[0] if output.node and output.node.op == "ZipMap" else output
        if edge.dtype.startswith("float"):
            found[output.name] = edge
    return found


def _likeliest(outputs: dict[str, Edge]) -> str:
    """The first output that is no hidden layer: a model may give features beside its logits."""
    rows = {name: edge for name, edge in outputs.items() if edge.shape[:1] == (None,)} or outputs
    layers = {
        name: {w for w in stored_behind([edge]) if w.rank > 1 and w.dtype == "float32"}
        for name, edge in rows.items()
    }
    return next(name for name in rows if not any(layers[name] < other for other in layers.values()))
