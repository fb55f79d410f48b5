"""Jobs of trees on made-up tables, in the simulator or without any fleet."""

from pathlib import Path

import numpy as np
import onnxruntime

from fedbus.job.file import job_from
from fedbus.job.submission import prepare
from fedbus_core.onnx.plan import X, Y
from fedbus_core.trees.forest import Forest
from fedbus_core.trees.histograms import Histograms
from fedbus_edge_client.data.source import DataSource
from fedbus_edge_client.trees.rows import BinnedRows
from fedbus_edge_client.trees.sums import bucket_counts, level_sums
from fedbus_fl_server.trees.binning import Binning
from fedbus_fl_server.trees.growth import Growth
from tests.simulation.queries import submit_query
from tests.simulation.statistics import csv_text, fleet_holding

MODES = ["idle", "run", "clean", "heat", "cool"]
FEATURES = {"features": ["pressure", "flow", "mode", "steps"], "categories": {"mode": MODES}}
TASKS = {
    "classes": {
        "data": {"target": "state", "classes": ["ok", "worn", "blocked"]},
        "model": {"class_weights": {"blocked": 3}},
    },
    "two classes": {"data": {"target": "alarm", "classes": ["no", "yes"]}},
    "numbers": {
        "data": {
            "target": ["power", "wear"],
            "target_mean": [3.8e5, 0],
            "target_std": [1.6e5, 5e-6],
        },
        "model": {"loss": "mse"},
    },
}


def pumps(rows=900, seed=0):
    """A sensor far from zero, one whose gaps mean trouble, a category, and whole numbers."""
    random = np.random.default_rng(seed)
    pressure, flow = random.normal(1010, 5, rows).round(2), random.lognormal(0, 1, rows).round(3)
    mode, steps = random.integers(5, size=rows), random.integers(4, size=rows)
    is_gap, is_odd = random.random(rows) < 0.1, mode % 2 == 1
    state = np.where(is_gap | (flow > 5), 2, (pressure > 1011) ^ is_odd)
    return {
        "pressure": pressure,
        "flow": np.where(is_gap, np.nan, flow),
        "mode": np.array(MODES)[mode],
        "steps": steps,
        "state": np.array(["ok", "worn", "blocked"])[state],
        "alarm": np.where(state == 2, "yes", "no"),
        "power": (
            2e5 + 300 * pressure * is_odd + 4e4 * steps + random.normal(0, 1e3, rows)
        ).round(),
        "wear": (1e-6 * (pressure - 1010) + 5e-6 * is_gap).round(9),
    }


def dealt(table, devices, by=None):
    """Sorted by a column, so that no device is like another, or else in turn."""
    rows = len(next(iter(table.values())))
    order = np.argsort(table[by], kind="stable") if by else np.arange(rows)[::-1]
    return [{n: own[part] for n, own in table.items()} for part in np.array_split(order, devices)]


def tree_job(task="classes", rounds=17, **tables):
    own = TASKS[task] | {"data": FEATURES | TASKS[task]["data"], "trees": {"depth": 4}}
    own |= {name: own.get(name, {}) | table for name, table in tables.items()}
    return job_from({"rounds": rounds} | own)


def start_job(folder, job, tables, **options):
    fleet = fleet_holding(folder, tables, **options)
    fleet.wait(lambda: fleet.state and fleet.state.devices_online == len(tables))
    submit(fleet, prepare(job, Path()))
    return fleet


def submit(fleet, submission):
    id = submit_query(fleet, submission.brief, submission.weights, None)
    fleet.wait(lambda: fleet.state.job == id)


def final_forest(fleet):
    fleet.finish()
    return Forest.decode(fleet.blob(fleet.job.weights))


def same_trees(one, other):
    pairs = zip(one.levels(), other.levels(), strict=True)
    return len(one) > 0 and all(a.packed() == b.packed() for a, b in pairs)


def examples_in(path, brief):
    return DataSource(path, brief.job.data, brief.plan.example).load()


def arrays_of(examples):
    batch = examples.take(np.arange(len(examples)))
    return batch[X], batch[Y]


def grown(brief, model, examples, rounds):
    """The forest's bytes after so many rounds, with one device and no fleet."""
    job, rows = brief.job, None
    for _ in range(rounds):
        forest = Forest.decode(model)
        if forest.bins.rounds_left:
            model = Binning(job, forest).grown(bucket_counts(examples, job, forest), len(examples))
            continue
        rows = rows or BinnedRows(examples, job, forest)
        rows.follow(forest)
        sums = level_sums(rows, job, forest, Histograms(job, forest))
        model = Growth(job, forest).grown(sums, len(examples))
    return model


def forest_after(folder, rounds, task="classes", rows=900, **tables):
    """With its brief and the examples that it has grown on."""
    (path := folder / "d.csv").write_text(csv_text(pumps(rows)))
    first = prepare(tree_job(task, **tables), Path())
    examples = examples_in(path, first.brief).train
    return first.brief, examples, Forest.decode(grown(first.brief, first.weights, examples, rounds))


def run_onnx(file, x):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return session.run(["output"], {"input": x})[0]
