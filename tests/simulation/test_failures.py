"""What happens when servers, coordinators, disks and the broker fail."""

import copy
import itertools

import numpy as np
import pytest

from fedbus_core.errors import FedbusError
from tests.simulation.fleet import Fleet
from tests.simulation.test_method import INITIAL, fedavg, uneven


def running(rounds=4, **options):
    """A fleet in the middle of round 2, with some updates in and some to come."""
    fleet = Fleet(**{"servers": 2, "devices": 6, "train": uneven} | options)
    fleet.seconds = lambda device, round: 0.1 + 0.1 * int(device[1:])
    fleet.start().submit(rounds, INITIAL)
    fleet.reach(2)
    fleet.world.run(0.35)
    return fleet


def assert_as_if_unbroken(fleet, rounds=4):
    assert [line["updates"] for line in fleet.finish()] == [6] * rounds
    np.testing.assert_allclose(fleet.weights()["w"], fedavg(6, rounds), atol=1e-6)
    assert set(fleet.trainings.values()) == {1}


def stall(fleet):
    """Seconds from now to round 2's end, less what its training had left."""
    began = fleet.world.now
    fleet.wait(lambda: fleet.triggers("second", 2))
    return fleet.world.now - began - 0.25


def kill_daemons(fleet):
    for process in fleet.servers + fleet.coordinators:
        process.kill()


def flip(disk, name):
    disk.files[name] = (
        disk.files[name][:-9] + bytes([disk.files[name][-9] ^ 1]) + disk.files[name][-8:]
    )


def newest_checkpoint(disk):
    return max((n for n in disk.files if n.startswith("checkpoint-")), key=lambda n: int(n[11:]))


@pytest.mark.parametrize("order", [*itertools.permutations(["broker", "s0", "c0", "devices"])])
def test_roles_start_in_any_order(order):
    fleet = Fleet(devices=2)
    fleet.world.stop_broker()
    for name in order:
        if name == "broker":
            fleet.world.start_broker()
        for process in (
            fleet.devices if name == "devices" else [] if name == "broker" else [fleet[name]]
        ):
            process.start()
        fleet.world.run(7)
    assert len(fleet.run(2)) == 2


@pytest.mark.parametrize("victim", ["s0", "s1", "c0"])
@pytest.mark.parametrize(("how", "seconds"), [("kill", 0.3), ("stop", 0.3), ("freeze", 6.5)])
def test_one_failure_mid_round_changes_nothing(victim, how, seconds):
    fleet = running(coordinators=2)
    assert fleet.state.leader == "c0"
    getattr(fleet[victim], how)()
    assert stall(fleet) < seconds
    fleet.wait(lambda: fleet.triggers("second", 3))
    fleet[victim].thaw()
    assert_as_if_unbroken(fleet)


def test_a_server_with_the_leader_inside_is_replaced():
    fleet = running(servers=3, coordinators=0, hosted=True)
    fleet[fleet.state.leader].kill()
    assert stall(fleet) < 0.3
    assert_as_if_unbroken(fleet)


def test_a_primary_that_dies_mid_exchange_is_replaced():
    fleet, seen = running(servers=3), []
    fleet.world.observers.append(lambda _, topic, __: "/2/merged/" in topic and seen.append(topic))
    fleet.wait(lambda: seen)
    fleet["s0"].kill()
    assert_as_if_unbroken(fleet)
    assert fleet.history()[-1]["primary"] == "s1"


def test_a_restarted_coordinator_carries_on():
    fleet = running()
    fleet["c0"].kill(), fleet["c0"].start()
    assert stall(fleet) < 1
    assert_as_if_unbroken(fleet)


def test_a_job_outlasts_a_long_broker_outage():
    fleet = running()
    fleet.world.stop_broker(forget=True)
    fleet.world.run(600)
    fleet.world.start_broker()
    assert_as_if_unbroken(fleet)


def test_when_every_server_dies_status_says_so_and_the_job_goes_on():
    fleet = running()
    for server in fleet.servers:
        server.kill()
    fleet.world.run(30)
    assert fleet.state.waiting.startswith("a server")
    fleet.start()
    assert_as_if_unbroken(fleet)


def test_when_everything_is_killed_the_round_resumes_under_its_own_number():
    fleet = running()
    fleet.world.run(0.2)
    for process in fleet.world.processes.values():
        process.kill(will=False)
    fleet.start().wait(lambda: fleet.state)
    assert_as_if_unbroken(fleet)


def test_an_agent_that_reboots_keeps_the_brief():
    fleet, sent = running(), []
    name = fleet.job.brief.digest.encode()
    fleet.world.observers.append(lambda _, __, data: b"\xa6offset" in data and sent.append(data))
    fleet["d5"].kill(), fleet["d5"].start()
    assert [line["updates"] for line in fleet.finish()] == [6] * 4
    assert sent and not any(name in chunk for chunk in sent)


def test_an_agent_that_reboots_keeps_its_update():
    fleet = running()
    fleet.seconds = lambda device, round: 5
    fleet.reach(3)
    fleet.world.run(1)
    fleet.world.filters.append(
        lambda _, topic, __: "/update/" not in topic or fleet["d0"].lives > 1
    )
    fleet.world.run(4.5)
    fleet["d0"].kill(), fleet["d0"].start()
    fleet.finish()
    assert [key for key in fleet.trainings if key[::2] == ("d0", 3)] == [("d0", 1, 3)]


def test_servers_join_and_leave_while_the_job_runs():
    fleet = running(8, servers=1)
    fleet.servers.append(fleet.add_server("s1").start())
    fleet.wait(lambda: fleet.triggers("second", 4))
    fleet["s0"].stop()
    assert_as_if_unbroken(fleet, 8)
    assert [sorted(line["servers"]) for line in fleet.history()][::3] == [
        ["s0"],
        ["s0", "s1"],
        ["s1"],
    ]


def test_a_stale_server_that_comes_up_first_does_not_roll_the_job_back():
    fleet = running(6, servers=3)
    fleet["s2"].kill()
    fleet.wait(lambda: fleet.triggers("second", 4))
    kill_daemons(fleet)
    fleet["c0"].disk.files.clear()
    fleet["s2"].start(), fleet["c0"].start()
    fleet.world.run(60)
    assert fleet.state.waiting.startswith("a quorum: start 1 of server s0, server s1")
    assert len(fleet.triggers("second", 2)) == 1
    fleet.start()
    assert_as_if_unbroken(fleet, 6)


def test_status_warns_when_one_more_failure_would_stop_the_job():
    fleet = running(30, servers=3, coordinators=2)
    assert fleet.state.warnings == ()
    for victim in ("s2", "s1"):
        fleet[victim].kill()
        fleet.world.run(3)
    assert "the loss of server s0" in fleet.state.warnings[0]
    fleet["c1"].kill()
    fleet.world.run(2)
    assert "standby coordinator" in fleet.state.warnings[1]


def test_recover_goes_on_from_what_is_left_and_outranks_those_who_return():
    fleet = running(6, servers=3)
    assert "nothing to recover" in fleet.command("recover")
    fleet["s0"].kill(), fleet["s1"].kill()
    fleet.world.run(30)
    assert "fedbus recover" in fleet.state.waiting
    assert fleet.command("recover") is None
    fleet.wait(lambda: fleet.triggers("second", 4))
    fleet.start()
    assert_as_if_unbroken(fleet, 6)
    assert len({server.disk.files[fleet.job.history_name] for server in fleet.servers}) == 1


def test_a_server_with_an_emptied_folder_is_not_the_voter_it_was():
    fleet = running(servers=1)
    fleet["s0"].kill()
    fleet["s0"].disk.files.clear()
    fleet["s0"].start()
    fleet.world.run(30)
    assert "server s0 with its old state folder" in fleet.state.waiting
    assert fleet.command("recover") is None
    assert fleet.state.phase == "idle"
    assert len(fleet.run(2, INITIAL)) == 2


@pytest.mark.parametrize("file", ["checkpoint", "model", "history"])
@pytest.mark.parametrize("servers", [1, 2])
def test_a_damaged_file_is_noticed_and_mended(file, servers):
    fleet = running(6, servers=servers)
    fleet.reach(4)
    disk = fleet["s0"].disk
    fleet.world.run(0.1)
    kill_daemons(fleet)
    names = {
        "checkpoint": newest_checkpoint(disk),
        "model": f"blob-{fleet.job.weights.digest}",
        "history": fleet.job.history_name,
    }
    if file == "history":
        disk.files[names[file]] = b"?" + disk.files[names[file]][1:]
    else:
        flip(disk, names[file])
    fleet.start().world.run(10)
    if servers == 1:
        assert "fedbus recover" in fleet.state.waiting
        assert fleet.command("recover") is None
    fleet.wait(lambda: fleet.state.phase == "finished" and fleet.servers_agree())
    np.testing.assert_allclose(fleet.weights()["w"], fedavg(6, 6), atol=1e-6)
    assert len({server.disk.files[fleet.job.history_name] for server in fleet.servers}) == 1


def test_a_checkpoint_of_a_later_format_is_refused_and_left_alone():
    fleet = running(servers=1)
    fleet["s0"].kill()
    disk = fleet["s0"].disk
    name = newest_checkpoint(disk)
    disk.files[name] = disk.files[name].replace(b"fedbus 2 ", b"fedbus 3 ", 1)
    before = dict(disk.files)
    with pytest.raises(FedbusError, match="newer Fedbus"):
        fleet.start().world.run(1)
    assert disk.files == before


def test_a_full_disk_takes_that_server_out_until_there_is_room():
    fleet = running(20)
    fleet["s0"].disk.full = True
    fleet.wait(lambda: fleet.triggers("second", 3))
    assert (
        "Server s0 is out: it cannot write to its state folder (No space" in fleet.state.warnings[0]
    )
    fleet["s0"].disk.full = False
    assert_as_if_unbroken(fleet, 20)
    assert sorted(fleet.history()[-1]["servers"]) == ["s0", "s1"]


def test_old_models_are_pruned_to_the_number_to_keep():
    fleet = Fleet(keep=3)
    history = fleet.run(8)
    fleet.world.run(1)
    kept = {name[5:] for name in fleet["s0"].disk.files if name.startswith("blob-")}
    others = fleet.job.brief, fleet.job.sections["scores"]
    assert kept == {line["digest"] for line in history[-3:]} | {blob.digest for blob in others}


def test_nothing_of_an_earlier_job_is_mixed_into_the_next():
    fleet = running()
    assert "one runs at a time" in fleet.submit(1)
    fleet.world.run(0.2)
    assert fleet.command("stop") is None
    for process in fleet.world.processes.values():
        process.kill(will=False)  # so the retained messages say that all are online
    fleet.devices[-1].plugged = False
    fleet.start()
    assert fleet.submit(3, INITIAL) is None
    assert [line["requests"] for line in fleet.finish()] == [5, 5, 5]
    np.testing.assert_allclose(fleet.weights()["w"], fedavg(5, 3), atol=1e-6)


def test_a_server_from_another_fleet_is_left_out_and_left_whole():
    other, fleet = Fleet(seed=1), running(servers=1)
    other.run(9)
    stranger = fleet.add_server("a-stranger")
    stranger.disk = copy.deepcopy(other["s0"].disk)
    stranger.start()
    assert_as_if_unbroken(fleet)
    assert "a-stranger is left out" in fleet.state.warnings[0]
    assert stranger.machine.replica.vote.committed.job == other.job


def test_pause_holds_the_job_and_loses_no_work():
    fleet = running()
    assert fleet.command("pause") is None
    fleet.world.run(60)
    assert (fleet.state.phase, fleet.job.round) == ("paused", 1)
    assert fleet.command("resume") is None
    assert_as_if_unbroken(fleet)


def test_devices_follow_a_restored_fleets_lower_ballot():
    fleet = running(30, servers=1)
    backup = copy.deepcopy(fleet["s0"].disk)
    for _ in range(3):
        fleet["c0"].kill(), fleet["c0"].start()
        fleet.world.run(1.5)
    kill_daemons(fleet), fleet.operator.kill()
    fleet["s0"].disk, fleet["c0"].disk.files = backup, {}
    fleet.start().wait(lambda: fleet.state)
    assert [line["updates"] for line in fleet.finish()] == [6] * 30


def test_a_restart_does_not_shrink_the_timer_below_what_training_takes():
    fleet = Fleet(servers=2)
    fleet.seconds = lambda device, round: 50
    fleet.start().submit(4)
    fleet.reach(2)
    fleet.world.run(49)
    kill_daemons(fleet)
    fleet.world.run(5)
    assert [line["updates"] for line in fleet.start().finish()] == [4] * 4


def test_a_short_outage_of_all_devices_does_not_cost_the_round():
    fleet = Fleet()
    fleet.seconds = lambda device, round: 30
    fleet.start().submit(1)
    fleet.reach(1)
    fleet.world.run(5)
    for plugged in (False, True):
        for device in fleet.devices:
            device.plugged = plugged
            device.cut()
        fleet.world.run(8)
    assert [line["updates"] for line in fleet.finish()] == [4]


def test_training_that_outlasts_the_first_timers_is_not_done_again():
    fleet = Fleet(devices=2)
    fleet.seconds = lambda device, round: 600
    last = fleet.run(1)[-1]
    assert (last["updates"], last["late"], len(fleet.trainings)) == (2, 0, 2)
    assert fleet.weights()["w"].tolist() == [1] * 4


def test_a_leader_that_has_just_connected_does_not_wait_for_a_server_that_it_saw_die():
    fleet = running(servers=3)
    fleet["c0"].cut()
    fleet.reach(3)
    fleet["s0"].kill()
    began = fleet.world.now
    fleet.wait(lambda: fleet.triggers("second", 3))
    assert fleet.world.now - began < 0.8


def test_a_power_cut_after_quick_rounds_loses_no_line_of_history():
    fleet = Fleet(keep=1)
    fleet.start().submit(40)
    fleet.wait(lambda: fleet.triggers("second", 20))
    disk, name = fleet["s0"].disk, fleet.job.history_name
    fleet.wait(lambda: disk.unsynced(name).count(b"\n") == 5)
    written = len(disk.files[name])
    fleet["s0"].kill(will=False)
    assert len(disk.files[name]) < written
    assert [line["round"] for line in fleet.start().finish()] == list(range(1, 41))


def test_a_server_that_starts_on_a_full_disk_waits_for_room():
    fleet = Fleet()
    fleet["s0"].disk.full = True
    fleet.start().world.run(20)
    assert fleet.state.servers == {}
    fleet["s0"].disk.full = False
    assert len(fleet.run(2)) == 2
