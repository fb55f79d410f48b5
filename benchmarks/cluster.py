"""A job on three RabbitMQ 4 nodes, one of which is killed: `python -m benchmarks.cluster SBIN`.

Every daemon knows all three addresses. The node dies in the middle of a round, and the final model
must equal federated averaging worked out in numpy. Everything listens on loopback only.
"""

import argparse
import os
import signal
import socket
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from fedbus_broker.local.child_process import child
from fedbus_broker.local.start import HOST, free_port
from tests.end_to_end import toy
from tests.end_to_end.harness import Fleet, wait_for

NODES = [f"node{number}@localhost" for number in range(3)]
DEVICES = [f"device-{number}" for number in range(6)]
ROUNDS, FATAL_ROUND = 10, 4
SETTINGS = """
listeners.tcp = none
mqtt.listeners.tcp.1 = {host}:{port}
mqtt.allow_anonymous = true
distribution.listener.interface = {host}
log.console = true
cluster_formation.peer_discovery_backend = classic_config
cluster_formation.classic_config.nodes.1 = {first}
"""
# Erlang would start a port mapper that stays behind, and open its sockets on every interface.
ERLANG_FLAGS = (
    "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} "
    "-syslog protocol {rfc3164,udp,[{ip,{127,0,0,1}}]}"
)


def start_cluster(sbin, folder, running):
    """Returns each node's URL and process."""
    epmd_port = str(free_port())
    shared = os.environ | {
        "HOME": str(folder),  # for the cookie that the nodes share
        "PATH": f"{sbin}{os.pathsep}{os.environ['PATH']}",
        "ERL_EPMD_ADDRESS": HOST,
        "ERL_EPMD_PORT": epmd_port,
        "ERL_FLAGS": ERLANG_FLAGS,
        "RABBITMQ_ENABLED_PLUGINS": "rabbitmq_mqtt",
    }
    running.enter_context(child(["epmd"], env=shared))
    nodes = []
    for name in NODES:
        (home := folder / name).mkdir()
        port = free_port()
        (home / "rabbitmq.conf").write_text(SETTINGS.format(host=HOST, port=port, first=NODES[0]))
        own = {
            "NODENAME": name,
            "DIST_PORT": free_port(),
            "CONFIG_FILE": home / "rabbitmq.conf",
            "ENABLED_PLUGINS_FILE": home / "plugins",
            "MNESIA_BASE": home,
            "LOG_BASE": home,
        }
        env = shared | {f"RABBITMQ_{key}": str(value) for key, value in own.items()}
        log = running.enter_context((home / "output").open("wb"))
        node = running.enter_context(
            child([sbin / "rabbitmq-server"], env=env, stdout=log, stderr=log)
        )
        wait_for(lambda port=port, node=node: listens(port) or node.poll() is not None)
        if node.poll() is not None:
            raise SystemExit((home / "output").read_text())
        nodes.append((f"mqtt://{HOST}:{port}", node))
    return nodes


def listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex((HOST, port))


def run_job(fleet, nodes, victim, size):
    def first(number):
        """All addresses, beginning with that node's."""
        return "--broker", ",".join(nodes[(number + step) % 3][0] for step in range(3))

    folder = fleet.folder
    fleet.coordinator("coordinator", *first(0))
    fleet.server("server-1", *first(1))
    fleet.server("server-2", *first(2))
    for number, device in enumerate(DEVICES):
        fleet.agent(device, "--trainer", toy.TRAINER, "--data", folder, *first(number))
    fleet.gathered(servers=2, devices=len(DEVICES))
    (hold := folder / f"hold-{FATAL_ROUND}").touch()
    fleet.command("submit", toy.write_job(folder, ROUNDS, size, min_devices=len(DEVICES)))
    wait_for(lambda: all((device, FATAL_ROUND) in toy.trainings(folder) for device in DEVICES))

    os.killpg(nodes[victim][1].pid, signal.SIGKILL)
    killed = time.monotonic()
    hold.unlink()
    wait_for(lambda: all((fleet[device].state / "model.npz").exists() for device in DEVICES))
    print(f"Every device had the final model {time.monotonic() - killed:.1f} s after the kill.")
    return fleet.history()


def check(fleet, history, size):
    for line in history:
        print("round {round}: {outcome}, {updates} updates, {seconds:.2f} s".format(**line))
    moved = [name for name, daemon in fleet.processes.items() if "lost the broker" in daemon.log]
    print(f"Moved to another node: {', '.join(moved)}.")
    assert len(moved) >= len(fleet.processes) // len(NODES)
    committed = [line["round"] for line in history if line["outcome"] == "committed"]
    assert len(committed) == ROUNDS
    assert max(Counter(toy.trainings(fleet.folder)).values()) == 1, "a device trained twice"
    fleet.command("export", "final.npz")
    right = toy.fedavg(DEVICES, committed, size)
    for file in "final.npz", *(f"state/{device}/model.npz" for device in DEVICES):
        np.testing.assert_allclose(np.load(fleet.folder / file)["w"], right, atol=2e-6)
    print("The servers and every device hold the right model, and no device trained twice.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sbin", type=Path, help="the folder that holds rabbitmq-server")
    parser.add_argument("--kill", type=int, choices=range(3), default=1, help="0 has the leader")
    parser.add_argument("--size", type=int, default=250_000, help="numbers in the model")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        nodes = start_cluster(options.sbin.resolve(), Path(scratch), running)
        fleet = running.enter_context(Fleet(scratch, ",".join(url for url, _ in nodes)))
        try:
            check(fleet, run_job(fleet, nodes, options.kill, options.size), options.size)
        except AssertionError:
            print(fleet.logs())
            raise


if __name__ == "__main__":
    main()
