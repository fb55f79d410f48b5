"""Daemons that are started by hand, and the commands that steer them."""

import csv
import io
import json
import re
import shutil
import signal

import onnx
import pytest

from fedbus_broker.local.child_process import child
from tests.end_to_end import toy
from tests.end_to_end.harness import fedbus, json_lines, wait_for

DEVICES = ["d1", "d2"]
LINE_KEYS = {
    *("round", "outcome", "closed_by", "requests", "updates", "examples", "servers", "primary"),
    *("thresholds", "seconds", "time", "bytes_up", "bytes_down", "refused", "digest", "metrics"),
}


def start_agents(fleet, *options):
    return [fleet.agent(id, "--trainer", toy.TRAINER, *options) for id in DEVICES]


def test_daemons_on_a_stock_broker_finish_two_jobs_and_stop_cleanly(stock_mosquitto, fleet_on):
    if not shutil.which("mosquitto_sub"):
        pytest.skip("mosquitto_sub is not installed")
    fleet = fleet_on(stock_mosquitto.url)
    folder = fleet.folder
    watch = ["mosquitto_sub", "-h", "127.0.0.1", "-p", str(stock_mosquitto.port), "-v"]
    with (folder / "seen").open("wb") as file:
        topic = "fedbus/+/round/+/trigger/#"
        fleet.running.enter_context(child([*watch, "-t", topic], stdout=file))
    submit = fleet.start("submit", "submit", toy.write_job(folder, 3), "--wait", "--json")
    wait_for(lambda: "Waiting for a leader" in submit.log)
    daemons = [*start_agents(fleet), fleet.server("s1"), fleet.server("s2"), fleet.coordinator("c")]

    assert submit.wait() == 0
    *lines, result = json_lines(submit.output)
    assert [line["round"] for line in lines] == [1, 2, 3]
    assert all(line.keys() >= LINE_KEYS for line in lines)
    assert lines == fleet.history()
    assert "outcome" not in result
    final = toy.fedavg(DEVICES, [1, 2, 3])
    assert result["metrics"]["mean"] == pytest.approx(final.mean(), abs=1e-6)
    status = fleet.until(lambda s: [view["round"] for view in s["servers"].values()] == [3, 3])
    assert (status["phase"], status["leader"], status["devices_online"]) == ("finished", "c", 2)
    assert {view["digest"] for view in status["servers"].values()} == {lines[-1]["digest"]}
    assert status["metrics"] == result["metrics"]
    seen = [line.split(" ", 1) for line in (folder / "seen").read_text().splitlines()]
    triggers = {(topic, json.loads(payload)["round"]) for topic, payload in seen}
    assert triggers >= {
        (f"fedbus/default/round/{n}/trigger/{which}", n)
        for n in (1, 2, 3)
        for which in ("first", "second")
    }

    second = fleet.command("submit", toy.write_job(folder, 2, 5, name="second"), "--wait")
    assert "Finished after 2 rounds" in second.stdout
    assert [row["round"] for row in csv.DictReader(_text(fleet, "history", "--csv"))] == ["1", "2"]
    fleet.command("export", "second.npz")
    toy.check_model(folder / "second.npz", DEVICES, [1, 2], 5)

    assert [daemon.stop() for daemon in daemons] == [0] * 5
    for daemon in daemons:
        assert json_lines(daemon.log)[-1]["event"] == "stopped"
    for server in daemons[2:4]:
        ended = [line["round"] for line in json_lines(server.log) if line["event"] == "round over"]
        assert ended == [1, 2, 3, 1, 2]
    status = fleet.status()
    assert (status["leader"], status["phase"], status["servers"]) == (None, "unknown", {})
    assert status["last_known"]["job"]["name"] == "second"
    assert "fedbus coordinator" in status["waiting"]


def _text(fleet, *arguments):
    return io.StringIO(fleet.command(*arguments).stdout)


@pytest.mark.parametrize("options", [["--embedded"], []], ids=["embedded", "mosquitto"])
def test_a_fleet_works_in_mqtt_3_1_1_on_the_broker_command(fleet_on, options):
    fleet = fleet_on("", FEDBUS_MQTT_VERSION="3.1.1")
    broker = fleet.start("broker", "broker", "--port", 0, *options)
    url = wait_for(lambda: re.search(r"mqtt://[\d.]+:\d+", broker.output))[0]
    assert ("embedded" if options else "Mosquitto") in broker.output
    fleet.variables["FEDBUS_BROKER"] = url
    fleet.server("s1", "--coordinator")
    start_agents(fleet)

    fleet.command("submit", toy.write_job(fleet.folder, 2, 200_000), "--wait")

    fleet.command("export", "model.npz")
    toy.check_model(fleet.folder / "model.npz", DEVICES, [1, 2], 200_000)
    assert broker.stop() == 0
    assert "connection refused" in fleet.command("status", status=2).stderr


def test_a_job_can_be_paused_resumed_and_stopped(fleet):
    fleet.server("s1", "--coordinator")
    start_agents(fleet)
    job = toy.write_job(fleet.folder, 100_000, name="[bold]\x1b[2J", min_seconds=0.05)
    submit = fleet.start("submit", "submit", job, "--wait")
    wait_for(lambda: " updates" in submit.output)
    assert "one runs at a time" in fleet.command("submit", job, status=2).stderr

    fleet.command("pause")
    paused = len(fleet.history())
    shown = fleet.command("status").stdout
    assert f"[bold]\\x1b[2J: paused, {paused} of" in shown
    fleet.command("resume")
    fleet.until(lambda status: status["job"]["committed"] > paused)
    fleet.command("stop")

    assert submit.wait() == 1
    assert "\x1b" not in shown + submit.output
    assert "is stopped" in fleet.command("resume", status=2).stderr
    assert not (fleet["d1"].state / "model.npz").exists()


def test_release_and_rollback_reach_the_model_file_on_a_device(fleet):
    folder = fleet.folder
    fleet.command("init", "job")
    job = folder / "job" / "job.toml"
    job.write_text(re.sub(r"rounds = \d+", "rounds = 5", job.read_text()))
    fleet.server("s1", "--coordinator", "--keep", 3)
    agents = [fleet.agent(id, "--data", folder / "job" / "sample.csv") for id in DEVICES]

    def on_device(agent):
        return (agent.state / "model.onnx").exists() and (agent.state / "model.onnx").read_bytes()

    def exported(*options):
        fleet.command("export", "out.onnx", *options)
        return (folder / "out.onnx").read_bytes()

    assert "Trained:" in fleet.command("submit", job, "--wait").stdout
    final, earlier = exported(), exported("--round", 4)
    onnx.checker.check_model(final)
    assert final != earlier
    wait_for(lambda: all(on_device(agent) == final for agent in agents))

    assert agents[1].stop() == 0
    fleet.command("release", "--round", 4)
    wait_for(lambda: on_device(agents[0]) == earlier)
    agents[1].start()
    wait_for(lambda: on_device(agents[1]) == earlier)
    fleet.command("release")
    wait_for(lambda: all(on_device(agent) == final for agent in agents))

    assert "--keep" in fleet.command("export", "old.npz", "--round", 1, status=2).stderr
    assert "from 0 to 5" in fleet.command("release", "--round", 6, status=2).stderr


def test_an_agent_that_spares_its_flash_writes_nothing_in_rounds(fleet):
    fleet.server("s1", "--coordinator")
    usual = fleet.agent("d1", "--trainer", toy.TRAINER)
    sparing = fleet.agent("d2", "--trainer", toy.TRAINER, "--spare-flash")
    wait_for(lambda: all('"connected"' in agent.log for agent in (usual, sparing)))

    def written(agent):
        return {path: path.stat().st_mtime_ns for path in [agent.state, *agent.state.rglob("*")]}

    before = written(usual), written(sparing)
    job = toy.write_job(fleet.folder, 2, extra={"seconds": 0.3}, devices=2)
    job.write_text(job.read_text().replace('"always"', '"never"'))
    fleet.command("submit", job, "--wait")
    assert [line["updates"] for line in fleet.history()] == [2, 2]
    assert written(usual) != before[0] and written(sparing) == before[1]

    job.write_text(job.read_text() + "\n[privacy]\nepsilon = 8\nclip = 1.0\n")
    fleet.command("submit", job)
    wait_for(fleet.history)
    assert fleet.history()[0]["refused"] == {"spare_flash": 1}
    assert written(sparing) == before[1]

    both = "--trainer", toy.TRAINER, "--spare-flash", "--daily-bytes", "5MB"
    assert "Give one of them" in fleet.command("agent", *both, status=2).stderr


def test_one_disk_image_gives_each_device_its_own_id_which_it_keeps(fleet):
    def start(name):
        fleet.variables["XDG_STATE_HOME"] = str(fleet.folder / name)
        return fleet.start(name, "agent", "--trainer", toy.TRAINER)

    def ids(agent):
        return re.findall(r'"device": "([^"]+)"[^\n]*"started"', agent.log)

    first, second = start("first"), start("second")
    assert wait_for(lambda: ids(first)) != wait_for(lambda: ids(second))
    second.kill()
    second.start()
    wait_for(lambda: len(ids(second)) == 2)
    kept = (fleet.folder / "second/fedbus/default/agent/id").read_text().strip()
    assert ids(second) == [kept, kept]


def test_only_agents_with_the_jobs_tags_train(fleet):
    (fleet.folder / "agent.toml").write_text('tag = ["pump", "north"]')
    fleet.server("s1", "--coordinator")
    tags = {
        "d1": ["--tag", "pump", "--tag", "north"],
        "d2": ["--config", "agent.toml"],
        "d3": ["--tag", "pump"],
    }
    for id, options in tags.items():
        fleet.agent(id, "--trainer", toy.TRAINER, *options)
    fleet.gathered(1, 3)

    fleet.command("submit", toy.write_job(fleet.folder, 1, tags=["north", "pump"]), "--wait")

    fleet.command("export", "model.npz")
    toy.check_model(fleet.folder / "model.npz", ["d1", "d2"], [1])


def test_two_daemons_cannot_share_a_state_folder(fleet):
    server = fleet.server("s1")
    wait_for(lambda: "connected" in server.log)

    refused = fleet.command("server", "--id", "s2", "--state", server.state, status=2)

    assert f"in use by process {server.process.pid}" in refused.stderr
    server.send(signal.SIGINT)
    assert server.wait() == 0
    renamed = fleet.command("server", "--id", "s2", "--state", server.state, status=2)
    assert "--id s1" in renamed.stderr


def test_fleets_with_the_same_ids_share_a_broker(mosquitto, fleet):
    for name in ("north", "south"):
        fleet.start(name, "server", "--coordinator", "--id", "s1", "--fleet", name)
    for name in ("north", "south"):
        fleet.variables["FEDBUS_FLEET"] = name
        fleet.gathered(1, 0)
    assert "lost the broker" not in fleet["north"].log + fleet["south"].log

    run = ["run", toy.write_job(fleet.folder, 1), "--trainer", toy.TRAINER, "--fleet", "north"]
    refused = fedbus(fleet.folder, *run, "--broker", mosquitto.url, status=2)
    assert "already has a fleet 'north'" in refused.stderr
