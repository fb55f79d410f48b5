"""The commands that run until they are stopped."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from fedbus.cli.allowance import DailyBytes, OnlyIf, allowance
from fedbus.cli.options import Embedded, Trainer, option
from fedbus_core.errors import FedbusError

if TYPE_CHECKING:
    from fedbus.client.link import Link
    from fedbus.state_folder import StateFolder
    from fedbus_core.role import Role

Id = Annotated[
    str | None, option("--id", "ID", "By default one is made at first start, and then kept.")
]
State = Annotated[
    Path | None,
    option("--state", "DIR", "The state folder. By default under ~/.local/state/fedbus."),
]


def broker(
    port: Annotated[int, option("--port", "N", "0 takes any free port.")] = 1883,
    embedded: Embedded = False,
) -> None:
    """Start an MQTT broker on this machine's loopback."""
    import signal
    import sys
    from contextlib import suppress

    from fedbus_broker.local import local_broker

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with suppress(KeyboardInterrupt), local_broker(port, embedded=embedded) as running:
        print(f"Broker: {running.kind} at {running.url}. Stop it with Ctrl-C.")
        os.waitpid(running.pid, 0)
        sys.exit(f"The broker ({running.kind}) has ended. Start it again.")


def coordinator(link: "Link", id: Id = None, state: State = None, log_level: str = "info") -> None:
    """Count requests, keep time and send the triggers.

    One coordinator leads. Any others stand by.
    """
    limit_threads(1)
    from fedbus.cli.identity import identity
    from fedbus_coordinator.coordinator import Coordinator

    with identity("coordinator", link.fleet_name, id, state) as (id, folder):
        _serve(link, [Coordinator(id, link.topics, folder=folder)], folder)


def server(
    link: "Link",
    id: Id = None,
    state: State = None,
    site: Annotated[
        str, option("--site", "NAME", "The same for all servers on one broker.")
    ] = "default",
    coordinator: Annotated[bool, option("--coordinator", None, "Run a coordinator too.")] = False,
    keep: Annotated[int, option("--keep", "N", "How many models to keep.", min=1)] = 10,
    test: Annotated[
        Path | None, option("--test", "FILE", "Score each round's model on this data.")
    ] = None,
    trainer: Annotated[
        str | None, option("--trainer", "FILE.py:NAME", "Its `evaluate` scores --test.")
    ] = None,
    log_level: str = "info",
) -> None:
    """Sum the devices' updates and store the model."""
    limit_threads(1)
    from fedbus.cli.identity import identity
    from fedbus_coordinator.coordinator import Coordinator
    from fedbus_fl_server.server import Server

    judge = None
    if test:
        from fedbus.runner.judge import Judge
        from fedbus_edge_client.own_trainer import OwnTrainer

        judge = Judge(test, OwnTrainer.load(trainer) if trainer else None).or_nothing
    with identity("server", link.fleet_name, id, state) as (id, folder):
        roles: list[Role] = [Server(id, link.topics, folder, site=site, keep=keep, judge=judge)]
        if coordinator:
            roles.append(Coordinator(id, link.topics, host=id))
        _serve(link, roles, folder)


def agent(
    link: "Link",
    id: Id = None,
    state: State = None,
    data: Annotated[
        Path | None, option("--data", "PATH", "A CSV or .npz file, or a folder of them.")
    ] = None,
    trainer: Trainer = None,
    tag: Annotated[
        list[str] | None, option("--tag", "NAME", "For jobs that ask for tags. Give any number.")
    ] = None,
    threads: Annotated[
        int | None, option("--threads", "N", "Cores to train on. Built-in trainer: 1.", min=1)
    ] = None,
    only_if: OnlyIf = None,
    daily_bytes: DailyBytes = None,
    log_level: str = "info",
) -> None:
    """Train on this device's data.

    The released model is kept in the state folder, as model.onnx or model.npz.
    """
    if data is None and trainer is None:
        raise FedbusError("An agent needs something to train on. Give --data PATH or --trainer.")
    if data and not os.path.exists(data := data.expanduser().absolute()):
        raise FedbusError(f"There is no {data}. Give --data a file or a folder that exists.")
    if threads or not trainer:
        limit_threads(threads or 1)
    from fedbus.cli.identity import identity
    from fedbus_edge_client.agent import Agent
    from fedbus_edge_client.onnx_trainer import OnnxTrainer
    from fedbus_edge_client.own_trainer import OwnTrainer

    tags = [name.strip() for names in tag or () for name in names.split(",") if name.strip()]
    learner = OwnTrainer.load(trainer) if trainer else OnnxTrainer(threads or 1)
    with identity("agent", link.fleet_name, id, state) as (id, folder):
        allowed = allowance(only_if, daily_bytes, folder)
        role = Agent(
            id, link.topics, learner, data=data, folder=folder, tags=tags, allowance=allowed
        )
        _serve(link, [role], folder)


def limit_threads(count: int) -> None:
    """Call it before numpy loads. Its BLAS would keep a spinning thread on each core."""
    for library in ("OPENBLAS_NUM", "OMP_NUM", "MKL_NUM", "VECLIB_MAXIMUM"):
        os.environ.setdefault(f"{library}_THREADS", str(count))


def _serve(link: "Link", roles: Sequence["Role"], folder: "StateFolder") -> None:
    from fedbus_broker.shell import run_daemon

    log = roles[0].log
    log.info("started", fleet=link.fleet_name, state=str(folder.path))
    run_daemon(link.shell(roles))
    log.info("stopped")
