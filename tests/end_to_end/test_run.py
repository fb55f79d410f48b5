"""`fedbus.run` and `fedbus run`."""

import asyncio
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import fedbus
from tests.end_to_end import harness, toy
from tests.end_to_end.harness import json_lines, wait_for


def children_in(folder):
    """The live processes, but for this one, that run in this folder."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").readlink() == folder and int(process.name) != os.getpid():
                found[int(process.name)] = (process / "cmdline").read_text().split("\0")
        except OSError:
            pass
    return found


def retained(broker):
    command = ["mosquitto_sub", "-h", "127.0.0.1", "-p", str(broker.port), "-t", "#", "-v"]
    return subprocess.run([*command, "-W", "1"], capture_output=True, text=True).stdout


@pytest.mark.parametrize("servers", [1, 2, 5])
def test_the_model_is_the_weighted_average_with_any_number_of_servers(tmp_path, servers):
    job = toy.write_job(tmp_path, 3, 1000)

    result = fedbus.run(job, devices=9, servers=servers, trainer=toy.train)

    devices = [f"device-{n}" for n in range(1, 10)]
    np.testing.assert_allclose(result.weights["w"], toy.fedavg(devices, [1, 2, 3], 1000), atol=2e-6)
    assert [len(line["servers"]) for line in result.history] == [servers] * 3
    assert {line["examples"] for line in result.history} == {sum(map(toy.examples, devices))}


def test_names_dtypes_and_shapes_come_back_unchanged_inside_an_event_loop(tmp_path, capfd):
    weights = {
        "single": np.ones((2, 3), np.float32),
        "half": np.ones(3, np.float16),
        "double": np.ones((1, 1, 2), np.float64),
        "mask": np.array([True, False]),
        "steps": np.array(7, np.int64),
    }
    np.savez(tmp_path / "w.npz", **weights)
    job = {"rounds": 2, "model": {"file": tmp_path / "w.npz"}}

    def train(weights, task):
        return fedbus.Result({n: w if n == "mask" else w + 1 for n, w in weights.items()}, 3)

    async def cell():
        return fedbus.run(job, devices=2, trainer=train, embedded=True, out=tmp_path / "out")

    result = asyncio.run(cell())

    with np.load(result.paths["weights"]) as saved:
        for found in (result.weights, dict(saved)):
            assert list(found) == list(weights)
            for name, before in weights.items():
                expected = before if name == "mask" else before + 2
                np.testing.assert_array_equal(found[name], expected, strict=True)
    assert capfd.readouterr() == ("", "")


def test_functions_take_turns_and_evaluate_scores_the_test_file(tmp_path):
    (test := tmp_path / "test.txt").write_text("5")
    inside = []

    def train(weights, task):
        inside.append(task.device)
        time.sleep(0.1)
        assert inside == [task.device]
        inside.clear()
        return toy.train(weights, task)

    def evaluate(weights, task):
        assert not inside
        return {"mean": weights["w"].mean() + (float(task.data.read_text()) if task.data else 0)}

    job = toy.write_job(tmp_path, 2)
    result = fedbus.run(job, devices=3, trainer=train, evaluate=evaluate, test=test)

    means = [toy.fedavg(["1", "2", "3"], rounds).mean() for rounds in ([1], [1, 2])]
    tested = [line["metrics"]["test_mean"] - 5 for line in result.history]
    assert tested == pytest.approx(means, abs=1e-5)
    assert result.metrics["mean"] == pytest.approx(means[1], abs=1e-5)
    assert [line["faults"] for line in result.history] == [{}, {}]


def test_a_job_from_init_learns_and_its_test_accuracy_is_the_exported_models(tmp_path):
    x = np.random.default_rng(0).normal(size=(900, 2)).round(3)
    y = (x[:, 0] > x[:, 1] ** 2).astype(int)
    for name, part in ("train", slice(600)), ("test", slice(600, None)):
        rows = (f"{a},{b},{label}\n" for (a, b), label in zip(x[part], y[part], strict=True))
        (tmp_path / f"{name}.csv").write_text("a,b,label\n" + "".join(rows))
    harness.fedbus(tmp_path, "init", "job", "--data", "train.csv", "--target", "label")

    options = "--data", "train.csv", "--test", "test.csv", "--devices", 4, "--servers", 2, "--json"
    done = harness.fedbus(tmp_path, "run", "job/job.toml", *options)

    *lines, result = json_lines(done.stdout)
    session = onnxruntime.InferenceSession(tmp_path / "fedbus-out/model.onnx")
    (output,) = session.run(None, {session.get_inputs()[0].name: x[600:].astype(np.float32)})
    accuracy = np.mean(output.argmax(1) == y[600:])
    assert result["metrics"]["test_accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0.9
    assert all({"test_accuracy", "test_loss"} <= line["metrics"].keys() for line in lines)
    stored = json_lines((tmp_path / result["paths"]["history"]).read_text())
    assert len(stored) == 20
    assert all(line.items() <= kept.items() for line, kept in zip(lines, stored, strict=True))


def test_a_trainer_file_shares_no_globals_and_prints_nothing_among_the_json(tmp_path, mosquitto):
    (tmp_path / "own.py").write_text(
        "import os, fedbus\n"
        "print('loading')\n"
        "calls = []\n"
        "def train(weights, task):\n"
        "    calls.append(os.write(1, b'training\\n'))\n"
        "    return fedbus.Result(weights, 1, {'calls': len(calls)})\n"
        "def evaluate(weights, task):\n"
        "    return {'size': task.data.stat().st_size} if task.data else {}\n"
    )
    options = "--trainer", "own.py:train", "--devices", 3, "--test", "w.npz", "--json"

    job = toy.write_job(tmp_path, 2)
    done = harness.fedbus(tmp_path, "run", job, *options, "--broker", mosquitto.url)

    size = (tmp_path / "w.npz").stat().st_size
    metrics = [line["metrics"] for line in json_lines(done.stdout)[:-1]]
    assert metrics == [{"calls": n, "test_size": size} for n in (1, 2)]
    assert done.stderr.count("training") == 6
    assert retained(mosquitto) == ""


def test_a_run_that_stops_early_returns_the_best_model_with_its_own_metrics(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.zeros(1, np.float32))
    job = {"rounds": 50, "model": {"file": tmp_path / "w.npz"}, "round": {"tags": ["pump"]}}

    result = fedbus.run(
        job | {"stop": {"metric": "loss", "patience": 2}},
        devices=2,
        trainer=lambda weights, task: fedbus.Result({"w": weights["w"] + 1}, 1, {"at": task.round}),
        evaluate=lambda weights, task: {"loss": abs(weights["w"][0] - 3)},
    )

    assert result.weights["w"] == [3]
    assert result.metrics["loss"] == 0
    assert result.metrics.get("at") != len(result.history)


def test_a_second_run_into_the_same_folder_keeps_the_first_model(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.zeros(1, np.float32))
    (tmp_path / "job.toml").write_text('rounds = 1\n[model]\nfile = "w.npz"\n')

    for value in 1, 2:
        result = f"fedbus.Result(dict(w=weights['w'] + {value}), 1)"
        (tmp_path / "own.py").write_text(f"import fedbus\ntrain = lambda weights, task: {result}")
        done = harness.fedbus(tmp_path, "run", "job.toml", "--trainer", "own.py:train")

    assert "results to fedbus-out/earlier/1." in done.stdout
    for file, value in ("earlier/1/weights.npz", 1), ("weights.npz", 2):
        with np.load(tmp_path / "fedbus-out" / file) as saved:
            assert saved["w"] == [value]


def test_a_run_whose_devices_all_fail_ends_with_the_cause(tmp_path):
    (tmp_path / "own.py").write_text("def train(weights, task):\n    return weights['typo']\n")

    done = harness.fedbus(
        tmp_path, "run", toy.write_job(tmp_path, 2), "--trainer", "own.py:train", status=2
    )

    assert len(done.stderr.splitlines()) == 2
    assert "KeyError: 'typo' (own.py, line 2)" in done.stderr
    assert [path.name for path in (tmp_path / "fedbus-out").iterdir()] == ["report.html"]


def test_a_run_whose_timer_is_too_short_says_so(tmp_path):
    job = toy.write_job(tmp_path, 2, extra={"seconds": 60}, seconds=0.01)

    with pytest.raises(fedbus.FedbusError, match="Raise seconds"):
        fedbus.run(job, devices=2, trainer=toy.TRAINER)


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="needs Linux")
@pytest.mark.parametrize("end", ["interrupt", "terminate", "coordinator", "server-1"])
def test_a_run_that_is_ended_or_loses_a_daemon_leaves_nothing_behind(fleet, mosquitto, end):
    job = toy.write_job(fleet.folder, 100_000, min_seconds=0.05)
    run = fleet.start("run", "run", job, "--trainer", toy.TRAINER, "--devices", 2)
    wait_for(lambda: " updates" in run.output)

    if end in ("interrupt", "terminate"):
        number = signal.SIGINT if end == "interrupt" else signal.SIGTERM
        run.send(number)
        assert (run.wait(), run.log) == (128 + number, "")
    else:
        own = children_in(fleet.folder).items()
        (pid,) = (pid for pid, command in own if end in command and command[1] == "-P")
        os.kill(pid, signal.SIGKILL)
        assert run.wait() == 2
        assert f"{end} was killed" in run.log

    fleet.running.close()
    wait_for(lambda: not children_in(fleet.folder))
    assert list((fleet.folder / "tmp").iterdir()) == []
    assert retained(mosquitto) == ""
