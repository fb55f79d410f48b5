"""[personal]: each device's application gets a fine-tuned copy of the release, if that is better.

A model is a number `w`, which predicts a device's own number. Rounds leave it as it is, and
fine-tuning moves it there, but on d0 far away.
"""

import io
import json
import zipfile

import msgpack
import numpy as np
import pytest
from pydantic import ValidationError

import fedbus
from fedbus import Result
from fedbus.cli.render.text import figures
from fedbus_core.brief import Brief
from fedbus_core.errors import FedbusError
from fedbus_core.machine.machine import Publish
from fedbus_core.settings.job import Job
from fedbus_core.tensors.weights import Manifest
from fedbus_edge_client.limits import DeviceLimits
from tests.networks import mlp
from tests.simulation.disk import Killed
from tests.simulation.fleet import Fleet, number
from tests.simulation.test_failures import kill_daemons
from tests.simulation.test_secure_results import onnx_job
from tests.simulation.test_versions import rewrite

PERSONAL = {"personal": {"epochs": 2}}
SECURE = PERSONAL | {"secure": {}}
SHARED = 10  # whose errors on four devices are 10, 9, 8 and 7
TUNING = 2  # the number of the round after a job's only one


def train(weights, task):
    if task.round < TUNING:
        return Result(weights, 100)
    return Result({"w": np.array([number(task.device) or 99]), "b": weights["b"] + 1}, 100)


def evaluate(weights, task):
    return fedbus.score(np.full(20, number(task.device)), values=np.repeat(weights["w"], 20))


def fleet_of(**options):
    return Fleet(**{"servers": 2, "train": train, "evaluate": evaluate} | options)


def model(w=SHARED):
    return {"w": np.array([w], np.float32), "b": np.zeros(1, np.float32)}


def run(fleet, w=SHARED, job=PERSONAL):
    fleet.run(1, model(w), job=job)
    fleet.world.run(5)
    return fleet.job


def held(fleet, tensor="w"):
    return [float(fleet.released(device.name)[tensor][0]) for device in fleet.devices]


def is_personal(device):
    comment = zipfile.ZipFile(io.BytesIO(device.disk.files["model.npz"])).comment
    return "fedbus.personal" in json.loads(comment)


def task_of(work):
    return getattr(getattr(work.run, "func", None), "__name__", "")


def slow_down(device, seconds):
    """Fine-tuning takes that long, whether it is for the metrics or for the application."""
    usual = device.work_seconds

    def work_seconds(work):
        name = task_of(work)
        tunes = name == "_choose" or (name == "run" and work.run.args[0].duty == "personal")
        return seconds if tunes else usual(work)

    device.work_seconds = work_seconds


@pytest.mark.parametrize("job", [PERSONAL, SECURE])
def test_a_device_keeps_a_better_copy_and_the_job_reports_both_figures(job):
    fleet = fleet_of()
    scores = run(fleet, job=job).scores
    assert held(fleet) == [SHARED, 1, 2, 3]
    assert [is_personal(device) for device in fleet.devices] == [False, True, True, True]
    assert figures(scores, 1) == "mae 8.5, personal_mae 2.5"
    assert scores["personal_rmse"] == pytest.approx(5)
    assert not fleet.job.notices and any(says_personal(fleet)) == (job is PERSONAL)
    assert [fleet.trainings[device.name, 1, TUNING] for device in fleet.devices] == [2] * 4


def says_personal(fleet):
    return [fleet.servers[0].machine.roster.devices[d.name].personal for d in fleet.devices]


def test_a_device_says_that_it_has_a_copy_through_a_restart_and_until_the_next_release():
    fleet = fleet_of()
    run(fleet)
    for _ in range(2):
        assert says_personal(fleet) == [(), ("model",), ("model",), ("model",)]
        fleet["d1"].kill()
        fleet["d1"].start()
        fleet.world.run(5)
    run(fleet, 6, job={})
    assert says_personal(fleet) == [()] * 4


def test_only_the_named_tensors_change():
    fleet = fleet_of()
    run(fleet, job={"personal": {"epochs": 2, "tensors": ["w*"]}})
    assert (held(fleet), held(fleet, "b")) == ([SHARED, 1, 2, 3], [0] * 4)


def test_the_gate_compares_shared_models_and_each_release_replaces_the_copies():
    fleet = fleet_of()
    first = run(fleet)
    assert run(fleet, 6, job={}).held_back is None  # though it is worse than the copies
    assert held(fleet) == [6] * 4
    assert run(fleet, 20).held_back and held(fleet) == [6] * 4
    assert fleet.release(first) is None
    fleet.world.run(5)
    assert held(fleet) == [SHARED, 1, 2, 3]


def test_a_device_that_joins_later_fine_tunes_once_and_tells_its_application():
    seen = []

    def on_release(release, file):
        seen.append(float(fleet.released("d4")["w"][0]))
        return True

    fleet = fleet_of(agent_options={"d4": {"on_release": on_release}})
    run(fleet)
    late = fleet.add_device("d4")
    for _ in range(2):
        late.start()
        fleet.world.run(100)
        late.kill()
    assert seen == [SHARED, 4]


def test_fine_tuning_that_hangs_holds_up_no_release_and_goes_on_after_a_restart():
    fleet = fleet_of()
    usual = fleet["d1"].work_seconds
    slow_down(fleet["d1"], 1e6)
    job = run(fleet)
    assert held(fleet) == [SHARED, SHARED, 2, 3] and job.scores["mae"] == 8.5
    assert "of 3 devices and the shared ones of 4" in job.notices[0]
    fleet["d1"].work_seconds = usual
    fleet["d1"].kill()
    fleet["d1"].start()
    fleet.world.run(5)
    assert held(fleet) == [SHARED, 1, 2, 3]


def test_a_copy_of_an_earlier_release_never_replaces_a_later_one():
    fleet = fleet_of()
    plain, tuned = (
        run(fleet, w, job | {"release": {"when": "never"}}) for w, job in ((6, {}), (9, PERSONAL))
    )
    slow_down(fleet["d1"], 20)
    assert fleet.release(tuned) is None
    fleet.world.run(5)
    # A slow disk, so that the copy is made while the later release is being installed.
    fleet["d1"].work_seconds = lambda work: 30 if task_of(work) == "_write" else 0.01
    assert fleet.release(plain) is None
    fleet.world.run(200)
    assert held(fleet) == [6] * 4


def test_a_crash_while_a_release_is_installed_brings_back_no_copy_of_the_one_before():
    def on_release(release, file):
        if release.job != first.id:
            fleet["d1"].plugged = False
            raise Killed
        return True

    fleet = fleet_of(agent_options={"d1": {"on_release": on_release}})
    allowed = [True]
    fleet.device_limits = lambda id, disk: DeviceLimits(lambda: bool(allowed))
    first, second = (
        run(fleet, w, job | {"release": {"when": "never"}}) for w, job in ((9, PERSONAL), (6, {}))
    )
    allowed.clear()
    for job in first, second:
        assert fleet.release(job) is None
        fleet.world.run(5)
    allowed.append(True)
    fleet["d1"].start()
    fleet.world.run(100)
    assert held(fleet) == [6] * 4


@pytest.mark.parametrize("seconds", ["auto", 20])
def test_the_job_waits_for_as_many_passes_as_it_asks_for(seconds):
    fleet = fleet_of()
    fleet.seconds = lambda device, round: 15 if device == "d1" else 1
    for device in fleet.devices:
        slow_down(device, 20 * fleet.seconds(device.name, 1))
    fleet.run(1, model(), job={"personal": {"epochs": 20}}, seconds=seconds)
    assert fleet.job.scores["personal_mae"] == 2.5


def test_a_late_repeat_of_the_shared_scores_is_not_taken_for_personal_ones():
    fleet, sent = fleet_of(), []
    slow_down(device := fleet["d1"], 3)

    def note(sender, topic, payload):
        if sender is device and "/update/" in topic:
            sent.append(Publish(topic, payload))

    fleet.world.observers.append(note)
    fleet.start().submit(1, model(), job=PERSONAL)
    fleet.wait(lambda: fleet.job.fine_tuning)
    fleet.world.run(1)
    fleet.world.publish(device, sent[-1])
    fleet.finish()
    assert fleet.job.scores["personal_mae"] == 2.5


def test_fine_tuning_waits_for_the_owners_condition():
    fleet, allowed = fleet_of(), [True]
    fleet.device_limits = lambda id, disk: DeviceLimits(lambda: bool(allowed))
    job = run(fleet, job=PERSONAL | {"release": {"when": "never"}})
    allowed.clear()
    fleet.release(job)
    fleet.world.run(200)
    assert held(fleet) == [SHARED] * 4
    allowed.append(True)
    fleet.world.run(61)
    assert held(fleet) == [SHARED, 1, 2, 3]


def test_a_device_whose_fine_tuning_fails_is_named_and_tries_again():
    broken = {"d1"}

    def fragile(weights, task):
        if task.round == TUNING and task.device in broken:
            raise MemoryError
        return train(weights, task)

    fleet = fleet_of(train=fragile)
    assert "Fine-tuning failed on d1 (trainer_error:MemoryError)." in run(fleet).notices
    assert held(fleet) == [SHARED, SHARED, 2, 3]
    fleet.run(
        1, model(), job={"model": {"file": "w.npz", "name": "b"}, "release": {"when": "never"}}
    )
    errors = {server.machine.roster.devices["d1"].error for server in fleet.servers}
    assert errors == {"personal:trainer_error:MemoryError"}  # an update that counts mends nothing
    broken.clear()
    fleet.world.run(61)
    assert held(fleet) == [SHARED, 1, 2, 3]


def test_a_device_takes_its_error_back_once_it_has_fine_tuned():
    fleet = fleet_of(train=lambda w, task: None if task.round == TUNING else train(w, task))
    run(fleet)
    fleet.train = train
    fleet.world.run(61)
    assert {device.error for device in fleet.servers[0].machine.roster.devices.values()} == {None}


def test_a_copy_that_diverges_is_dropped():
    def wild(weights, task):
        return Result(weights | ({"w": [np.nan]} if task.round == TUNING else {}), 100)

    fleet = fleet_of(train=wild)
    assert run(fleet).scores["personal_mae"] == 8.5 and held(fleet) == [SHARED] * 4


def test_an_evaluate_of_bare_numbers_chooses_and_reports_no_personal_figure():
    fleet = fleet_of(evaluate=lambda *given: {"mae": evaluate(*given).scores["mae"][0]})
    job = run(fleet)
    assert held(fleet) == [SHARED, 1, 2, 3] and job.scores == {"mae": 8.5}
    assert "`fedbus.score`" in job.notices[0]


@pytest.mark.parametrize("old", [["d3"], ["d0", "d1", "d2", "d3"]])
def test_an_agent_without_the_feature_trains_and_is_not_asked_for_personal_scores(old):
    fleet = fleet_of()
    rewrite(fleet, lambda topic, fields: topic.endswith(tuple(old)) and fields.pop("features", 0))
    job = run(fleet)
    assert fleet.history()[0]["updates"] == 4
    assert f"of {4 - len(old)} devices and the shared ones of 4" in job.notices[0]


def test_a_model_that_is_only_evaluated_is_not_fine_tuned():
    fleet, manifest = fleet_of().start(), Manifest.of(model())
    job = Job.model_validate({"rounds": 1, "model": {"file": "w.npz"}} | PERSONAL)
    given = Brief(job=job, manifest=manifest), manifest.pack(model())
    fleet.ask(lambda operator, done: operator.submit(*given, done, kind="score"))
    fleet.wait(lambda: fleet.state.committed and fleet.job and fleet.job.over)
    assert figures(fleet.job.scores, 1) == "mae 8.5" and not fleet.trainings


def announcements(fleet):
    heard = []

    def note(sender, topic, payload):
        if "/update/" in topic and (said := msgpack.unpackb(payload))["type"] == "announcement":
            heard.append(said)

    fleet.world.observers.append(note)
    return heard


def test_under_privacy_devices_fine_tune_and_no_scores_leave():
    fleet = fleet_of()
    heard = announcements(fleet)
    private = {"privacy": {"epsilon": 5, "clip": 1e-6}, "release": {"when": "always"}}
    assert run(fleet, job=PERSONAL | private).scores == {}
    assert held(fleet)[1:] == [1, 2, 3] and not any(says_personal(fleet))
    assert heard and not any(said.get("scores") or said.get("tally") for said in heard)


def test_under_masks_no_second_sum_that_differs_by_one_device_is_unmasked():
    """With equal models everywhere, the difference of two exact sums would be that device's."""
    fleet = fleet_of(train=lambda weights, task: Result(weights, 100))
    heard = announcements(fleet)
    slow_down(fleet["d0"], 1e6)
    job = run(fleet, job=SECURE)
    assert job.scores["mae"] == 8.5 and "personal_mae" not in job.scores
    assert any("stay masked" in notice for notice in job.notices)
    assert not any(said.get("scores") or said.get("tally") for said in heard)


def test_under_masks_the_gain_of_one_device_alone_is_not_unmasked():
    tune = fleet_of().train
    fleet = fleet_of(train=lambda w, task: tune(w, task) if task.device == "d3" else Result(w, 100))
    assert "personal_mae" not in run(fleet, job=SECURE).scores
    assert "personal_mae" in run(fleet_of(train=lambda w, task: Result(w, 100)), job=SECURE).scores


@pytest.mark.parametrize("job", [PERSONAL, SECURE])
def test_the_personal_metrics_outlast_a_crash_of_all_daemons(job):
    fleet = fleet_of()
    slow_down(fleet["d1"], 3)
    fleet.start().submit(1, model(), job=job)
    fleet.wait(lambda: fleet.job.fine_tuning)
    fleet.world.run(1)
    kill_daemons(fleet)
    fleet.start().finish()
    assert figures(fleet.job.scores, 1) == "mae 8.5, personal_mae 2.5"


def test_the_built_in_trainer_fits_each_devices_own_rule(tmp_path):
    (tmp_path / "model.onnx").write_bytes(mlp([4, 8, 2]))
    for device in range(3):
        x = np.random.default_rng(device).normal(size=(400, 4)).astype(np.float32)
        np.savez(tmp_path / f"d{device}.npz", x=x, y=(x[:, device] > 0).astype(int))
    tables = {"model": {"file": "model.onnx"}, "personal": {"tensors": ["dense1.*"]}}
    fleet = onnx_job(tmp_path, {"rounds": 2} | tables)
    fleet.world.run(5)
    scores, shared = fleet.job.scores, fleet.weights()
    assert scores["accuracy"] < 0.8 and scores["personal_accuracy"] > 0.9
    assert {"personal_auc", "personal_f1", "personal_recall_0"} < scores.keys()
    for device in fleet.devices:
        file = device.disk.files["model.onnx"]
        assert shared["dense2.weight"].tobytes() in file
        assert shared["dense1.weight"].tobytes() not in file


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"personal": {"tensors": ["head.*"]}}, r"'head\.\*' matches no tensor"),
        ({"model": {"file": "m.onnx", "autoencoder": True}}, "cannot judge an autoencoder"),
        ({"data": {"holdout": 0}}, r"raise \[data\] holdout"),
    ],
)
def test_a_job_whose_copies_could_not_be_made_or_judged_is_refused(tables, cause):
    settings = {"rounds": 1, "model": {"file": "m.onnx"}} | PERSONAL | tables
    with pytest.raises((FedbusError, ValidationError), match=cause):
        Brief(job=Job.model_validate(settings), manifest=Manifest.of(model()))
