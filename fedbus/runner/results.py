"""What a run returns, and the files that it writes."""

import fcntl
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedbus.atomic_file import make_folder, open_folder, sync_folder
from fedbus.client.evaluation import Scores
from fedbus.client.status import FleetStatus
from fedbus.dashboard.document import report
from fedbus.job.model_files import replacing, write_model
from fedbus_core.blob import Buffer
from fedbus_core.brief import Brief
from fedbus_core.errors import FedbusError
from fedbus_core.protocol.control import Summary
from fedbus_core.settings.job import Job
from fedbus_core.tensors.weights import Weights
from fedbus_core.values import MetricValues

EARLIER = "earlier"  # in the output folder, with a numbered folder for each earlier run


@dataclass(frozen=True)
class RunResult:
    """What `fedbus.run` returns."""

    history: list[dict[str, Any]] = field(repr=False)  # a line for each round
    weights: Weights = field(repr=False)
    metrics: MetricValues  # of the final model
    # With `out`: "history", "report", "weights" unless it has trees, and "model" if it is ONNX.
    paths: dict[str, Path]
    # The final model's `classes` and `matrix`, on the devices' held-out data and on `test`.
    confusion: dict[str, Any] | None = field(repr=False)
    test_confusion: dict[str, Any] | None = field(repr=False)


@dataclass
class Account:
    """How a run went, as far as it came. Its report is drawn from this."""

    status: FleetStatus  # at its end, with the final model's metrics
    lines: list[Summary] = field(default_factory=list)
    scores: Scores | None = None


def output_paths(out: Path, job: Job, inputs: Iterable[Path | None]) -> dict[str, Path]:
    """The paths of the results, checked before the run so that none is lost. Creates nothing."""
    paths = {"history": out / "history.jsonl"}
    if not job.trees:
        paths["weights"] = out / "weights.npz"
    if job.gives_onnx:
        paths["model"] = out / "model.onnx"
    paths["report"] = out / "report.html"
    sources = {os.path.realpath(source) for source in inputs if source}
    if any(map(Path(os.path.realpath(out)).is_relative_to, sources)):
        raise FedbusError(f"{out} is among the data, and would be read as data. Change --out.")
    for path in paths.values():
        if os.path.realpath(path) in sources:
            raise FedbusError(f"The result would overwrite this run's input {path}. Change --out.")
        if os.path.isdir(path):
            raise FedbusError(f"{path} is a folder, and a result goes there. Change --out.")
    if os.path.lexists(out / EARLIER) and not os.path.isdir(out / EARLIER):
        raise FedbusError(f"{out / EARLIER} is a file, and earlier results go there. Change --out.")
    try:
        nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise FedbusError(f"Cannot write in {out}: {error.strerror}. Change --out.") from None
    return paths


def report_failure(account: Account, error: FedbusError, paths: dict[str, Path]) -> Path:
    """Writes a failed run's report, and returns its path. An earlier run's results stay whole."""
    path = paths["report"]
    if paths["history"].exists():
        path = path.with_stem("report-failed")
    with replacing(path) as file:
        file.write(report(account.status, account.lines, failure=str(error)))
    return path


@contextmanager
def making_room(paths: dict[str, Path]) -> Iterator[Path | None]:
    """Moves away the files that a run's results would replace, and yields their new folder.

    The output folder is locked during the block, so runs that end together write in turn.
    """
    if not paths:
        yield None
        return
    out = paths["history"].parent
    with ExitStack() as stack:
        try:
            make_folder(out)
            fcntl.flock(stack.enter_context(open_folder(out)), fcntl.LOCK_EX)
            files = [path for path in paths.values() if path.exists()]
            kept = _move_to_next_number(files, out / EARLIER) if files else None
        except OSError as error:
            raise FedbusError(f"Cannot write in {out}: {error.strerror}.") from None
        yield kept


def _move_to_next_number(files: list[Path], earlier: Path) -> Path:
    make_folder(earlier)
    numbers = [int(name) for name in os.listdir(earlier) if name.isdecimal()]
    make_folder(folder := earlier / str(max(numbers, default=0) + 1))
    for file in files:
        file.rename(folder / file.name)
    sync_folder(folder)
    return folder


def conclude(
    brief: Brief,
    buffer: Buffer,
    account: Account,
    paths: dict[str, Path],
    model_metadata: dict[str, str],
) -> RunResult:
    """Writes a finished run's files to `paths`, and returns its result."""
    status, lines = account.status, account.lines
    metrics = status["metrics"]
    for name, path in paths.items():
        if name == "history":
            with replacing(path) as file:
                file.writelines(line.encode() + b"\n" for line in lines)
        elif name == "report":
            with replacing(path) as file:
                file.write(report(status, lines, account.scores))
        else:
            write_model(path, brief, buffer, metrics, model_metadata if name == "model" else None)
    frozen = brief.frozen_weights()
    weights = frozen | brief.manifest.unpack(bytearray(buffer))
    history = [line.model_dump(exclude_none=True) for line in lines]
    return RunResult(
        history, weights, metrics, paths, status["confusion"], status["test_confusion"]
    )
