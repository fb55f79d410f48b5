"""Real daemons that are killed."""

import shutil

from tests.end_to_end import toy
from tests.end_to_end.harness import json_lines, wait_for

DEVICES = ["d1", "d2", "d3"]


def begin(fleet, *, hold):
    """Returns when every device is training in round `hold`, where they wait for `go_on`."""
    (fleet.folder / f"hold-{hold}").touch()
    fleet.coordinator("c")
    fleet.server("s1")
    fleet.server("s2")
    for id in DEVICES:
        fleet.agent(id, "--trainer", toy.TRAINER, "--data", fleet.folder)
    fleet.gathered(2, len(DEVICES))
    job = toy.write_job(fleet.folder, 3, seconds=60)
    submit = fleet.start("submit", "submit", job, "--wait", "--json")
    wait_for(lambda: {(id, hold) for id in DEVICES} <= set(toy.trainings(fleet.folder)))
    return submit


def go_on(fleet, hold):
    (fleet.folder / f"hold-{hold}").unlink()


def check_unbroken(fleet, submit):
    assert submit.wait() == 0
    *lines, _ = json_lines(submit.output)
    assert [(line["round"], line["updates"]) for line in lines] == [(1, 3), (2, 3), (3, 3)]
    fleet.command("export", "model.npz")
    toy.check_model(fleet.folder / "model.npz", DEVICES, [1, 2, 3])
    return lines


def test_killing_a_server_mid_round_changes_no_model_and_repeats_no_training(fleet):
    submit = begin(fleet, hold=2)
    shares = fleet.history()[0]["servers"]
    victim = max(shares, key=shares.get)

    fleet[victim].kill()
    go_on(fleet, 2)

    lines = check_unbroken(fleet, submit)
    assert victim not in lines[1]["servers"]
    assert sorted(toy.trainings(fleet.folder)) == [(id, n) for id in DEVICES for n in (1, 2, 3)]


def test_a_job_goes_on_after_everything_is_killed_and_submit_waits_it_out(mosquitto, fleet):
    submit = begin(fleet, hold=2)
    daemons = [process for process in fleet.processes.values() if process is not submit]

    mosquitto.stop()
    for daemon in daemons:
        daemon.kill()
    wait_for(lambda: "Waiting for the broker" in submit.log)
    go_on(fleet, 2)
    mosquitto.start()
    for daemon in daemons:
        daemon.start()

    check_unbroken(fleet, submit)


def test_recover_goes_on_from_the_one_server_that_is_left(fleet):
    submit = begin(fleet, hold=2)
    assert "nothing to recover" in fleet.command("recover", status=2).stderr
    for id in ("c", "s1"):
        fleet[id].kill()
        shutil.rmtree(fleet[id].state)
    stale = fleet.status()
    assert (stale["leader"], stale["last_known"]["phase"]) == (None, "running")
    fleet.coordinator("c2")
    fleet.until(lambda status: "fedbus recover" in (status["waiting"] or ""))

    fleet.command("recover")
    go_on(fleet, 2)

    check_unbroken(fleet, submit)
