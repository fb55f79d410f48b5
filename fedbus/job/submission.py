"""From a job and its model file to what the fleet is sent."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from fedbus.job.model_files import read_weights
from fedbus.job.trees import describe_trees, first_forest
from fedbus_core.brief import Brief
from fedbus_core.errors import FedbusError
from fedbus_core.settings.job import Job
from fedbus_core.tensors.weights import Manifest, TensorKind

NAMES_SHOWN = 6


@dataclass(frozen=True)
class Submission:
    """A job that is ready to send: its brief, its first weights, and notes for the user."""

    brief: Brief
    weights: bytes | bytearray
    frozen: Sequence[str] = ()
    untrainable: Sequence[str] = ()
    notes: Sequence[str] = ()

    def describe(self) -> str:
        """Which tensors train, and what becomes of the others."""
        tensors = self.brief.manifest.tensors
        counts = {tensor.name: tensor.count for tensor in tensors}
        counts |= {name: array.size for name, array in self.brief.frozen_weights().items()}
        groups = {
            "Trained": [tensor.name for tensor in tensors if tensor.kind == TensorKind.TRAINED],
            "Statistics": [
                tensor.name for tensor in tensors if tensor.kind == TensorKind.STATISTIC
            ],
            "Counters": [tensor.name for tensor in tensors if tensor.kind == TensorKind.COUNTER],
            "Frozen": self.frozen,
            "Not trainable": self.untrainable,
        }
        lines = [_line(title, names, counts) for title, names in groups.items() if names]
        return "\n".join([*lines, *self.notes])


def prepare(job: Job, folder: Path, *, to_train: bool = True) -> Submission:
    """`folder` is where the job file lies. Any ONNX model can be scored, and fewer can train."""
    if job.trees:
        if not to_train:
            raise FedbusError(
                "A job file with [trees] has no trees yet. Evaluate a job that has grown them, "
                "with --job, or give their .onnx file and --data."
            )
        return Submission(*first_forest(job), notes=[describe_trees(job)])
    path = folder / Path(job.model.file).expanduser()
    if not job.model.is_onnx:
        weights = read_weights(path)
        if job.model.freeze:
            raise FedbusError(
                f"[model] freeze needs an ONNX file. Leave the frozen tensors out of {path.name}, "
                "and load them in your trainer."
            )
        manifest = Manifest.of(weights, _marked(job.model.statistics, list(weights)))
        train_keys = tuple(sorted(job.train.model_fields_set))
        brief = Brief(job=job, manifest=manifest, train_keys=train_keys)
        return Submission(brief, manifest.pack(weights))

    if job.model.statistics:
        raise FedbusError(
            f"[model] statistics is for bare weights: the graph of {path.name} says which tensors "
            "are statistics. Remove it."
        )
    from fedbus_model.planner import make_plan  # imports onnx

    planned = make_plan(path, job, to_train=to_train)
    # Trees and the like have all their numbers in the plan.
    weights = planned.weights
    manifest = Manifest.of(weights, planned.kinds) if weights else Manifest(tensors=())
    brief = Brief(job=planned.job, manifest=manifest, plan=planned.plan)
    packed = manifest.pack(weights)
    return Submission(brief, packed, planned.frozen, planned.untrainable, planned.notes)


def with_model_classes(job: Job, folder: Path) -> Job:
    """The job, with the labels that its model gives its outputs, if it names none itself."""
    if job.data.classes or not job.model.is_onnx:
        return job
    from fedbus_model.planner import complete_classes  # imports onnx

    return complete_classes(folder / Path(job.model.file).expanduser(), job)


def unnamed_data(job: Job) -> str | None:
    """Advice on the [data] lists that the job lacks and devices with CSV files need, or None."""
    data, lines = job.data, []
    if data.target and not data.features:
        lines.append('  features = ["...", "..."]   # unless the columns are numbered: x1, x2, ...')
    if data.target and not data.classes and job.model.loss.endswith("cross_entropy"):
        lines.append('  classes = ["...", "..."]    # unless the labels count from 0')
    if not lines:
        return None
    opening = "Devices with CSV files will refuse this job until it has, under [data]:"
    cure = "`fedbus init DIR --from-fleet --target COLUMN` writes these lists."
    return "\n".join([opening, *lines, cure])


def _marked(patterns: Sequence[str], names: Sequence[str]) -> dict[str, TensorKind]:
    kinds: dict[str, TensorKind] = {}
    for pattern in patterns:
        found = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        if not found:
            raise FedbusError(
                f"[model] statistics: {pattern!r} matches no tensor. Use * for any text; the names "
                f"begin with {', '.join(names[:NAMES_SHOWN])}."
            )
        kinds |= dict.fromkeys(found, TensorKind.STATISTIC)
    return kinds


def _line(title: str, names: Sequence[str], counts: dict[str, int]) -> str:
    shown = names if len(names) <= NAMES_SHOWN else [*names[: NAMES_SHOWN - 2], "...", names[-1]]
    tensors = f"{len(names)} tensor{'s' * (len(names) > 1)}"
    count = sum(counts[name] for name in names)
    return f"{title}: {count:,} number{'s' * (count != 1)} in {tensors} ({', '.join(shown)})"
