"""Which model reaches the file on a device, with the built-in trainer and real processes."""

import re

import numpy as np
import onnx
import pytest

from tests.end_to_end.harness import json_lines, wait_for
from tests.networks import mlp

DEVICES = "d0", "d1", "d2", "d3"
JOB = """
name = "{name}"
rounds = {rounds}
model.file = "model.onnx"
round.min_devices = 4
train.learning_rate = {rate}
data = {{ target = "state", features = ["a", "b"], classes = ["ok", "warm", "fault"] }}
"""


def write_log(file, seed, states=("ok", "warm")):
    random, centres = np.random.default_rng(seed), {"ok": (0, 0), "warm": (4, 0), "fault": (0, 6)}
    rows = (
        (*random.normal(centres[state], 0.6).round(3), state)
        for state in random.choice(states, 600)
    )
    file.write_text("a,b,state\n" + "".join(f"{a},{b},{state}\n" for a, b, state in rows))


def submit(fleet, name, *options, rounds=8, rate=0.1, more="", status=0):
    (fleet.folder / "job.toml").write_text(JOB.format(name=name, rounds=rounds, rate=rate) + more)
    return fleet.command("submit", "job.toml", "--wait", *options, status=status)


def origins(fleet):
    """The name of the job that each device's file says it is from."""
    names = {job["id"]: job["name"] for job in json_lines(fleet.command("jobs", "--json").stdout)}
    files = {id: fleet[id].state / "model.onnx" for id in DEVICES}
    return {
        id: names[{p.key: p.value for p in onnx.load(file).metadata_props}["fedbus.job"]]
        for id, file in files.items()
        if file.exists()
    }


@pytest.fixture
def pumps(fleet):
    """Four agents. The first has the tag `lab`, and notes each release in the file `reloads`."""
    (fleet.folder / "model.onnx").write_bytes(mlp([2, 16, 3]))
    fleet.server("s1", "--coordinator")
    command = 'echo "$RELEASE_MODEL $RELEASE_ROUND $RELEASE_FILE" >> reloads'
    for number, id in enumerate(DEVICES):
        write_log(log := fleet.folder / f"{id}.csv", number)
        fleet.agent(
            id, "--data", log, *(() if number else ("--tag", "lab", "--on-release", command))
        )
    return fleet


def test_a_ruined_model_is_held_back_and_an_operator_can_try_it_and_go_back(pumps):
    good = dict.fromkeys(DEVICES, "good")
    assert "It is released to all devices" in submit(pumps, "good").stdout
    wait_for(lambda: origins(pumps) == good)

    ruined = submit(pumps, "ruined", rounds=3, rate=1e-6, status=3).stdout
    assert re.search(r"held back: its accuracy is [0-7]?\d\.\d%, against (99|100)\.\d%", ruined)
    assert "accuracy" in pumps.status()["held_back"] and origins(pumps) == good

    for mistake, cause in ("", "--tag is empty"), ("LAB", "no device with the tags LAB"):
        assert cause in pumps.command("release", "--tag", mistake, status=2).stderr
    pumps.command("release", "--tag", "lab")
    wait_for(lambda: origins(pumps) == good | {"d0": "ruined"})

    def listed():
        return json_lines(pumps.command("releases", "--json").stdout)

    wait_for(lambda: [row["devices"] for row in listed()] == [["d0"], ["d1", "d2", "d3"]])
    trial, general = listed()
    assert (trial["tags"], trial["basis"], general["name"]) == (["lab"], "asked", "good")
    assert trial["scores"]["accuracy"] < 0.8 < general["scores"]["accuracy"]

    pumps.command("release", "--job", "good")
    wait_for(lambda: origins(pumps) == good)
    file, reloads = pumps["d0"].state / "model.onnx", pumps.folder / "reloads"
    wait_for(lambda: reloads.read_text().splitlines() == [f"model {n} {file}" for n in (8, 3, 8)])


def test_a_fault_that_one_device_has_begun_to_see_is_learned(pumps):
    submit(pumps, "before", rounds=30)
    write_log(pumps.folder / "d3.csv", 3, ("ok", "warm", "fault"))
    *lines, end = json_lines(submit(pumps, "after", "--from", "before", "--json", rounds=15).stdout)
    assert [line["updates"] for line in lines] == [4] * 15
    assert end["metrics"]["recall_fault"] > 0.95 and end["released"]


def test_a_job_that_every_device_refuses_ends_the_wait_with_the_cause(pumps):
    for id in DEVICES:
        (pumps.folder / f"{id}.csv").write_text("a,state\n1,ok\n")
    refused = submit(pumps, "refused", status=2).stderr
    assert re.search(
        r"3 rounds in a row were skipped, with updates refused: 4 missing_col", refused
    )
    failing = json_lines(pumps.command("devices", "--failing", "--json").stdout)
    assert [device["id"] for device in failing] == list(DEVICES)


def test_an_anomaly_detector_that_no_device_has_scored_is_never_released(pumps):
    (pumps.folder / "model.onnx").write_bytes(mlp([2, 4, 2]))
    (pumps.folder / "job.toml").write_text(
        'rounds = 1\nmodel = { file = "model.onnx", autoencoder = true }\nrelease.when = "always"\n'
        'data = { features = ["a", "b"], holdout = 0 }\n'
    )
    ended = pumps.command("submit", "job.toml", "--wait", status=3).stdout
    assert "held back: no device scored it, so it has no anomaly threshold" in ended
    assert "no anomaly threshold" in pumps.command("release", status=2).stderr
    assert origins(pumps) == {}
