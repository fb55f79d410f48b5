"""The commands that run until they are stopped."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from fedbus.cli.allowance import DailyBytes, OnlyIf, allowance
from fedbus.cli.metrics import MetricsHost, MetricsPort, monitoring
from fedbus.cli.options import Embedded, Trainer, option, size
from fedbus_core.errors import FedbusError

if TYPE_CHECKING:
    from fedbus.client.connection import ConnectionOptions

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

    from fedbus_broker.local.start import local_broker

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with suppress(KeyboardInterrupt), local_broker(port, embedded=embedded) as running:
        print(f"Broker: {running.kind} at {running.url}. Stop it with Ctrl-C.")
        os.waitpid(running.pid, 0)
        sys.exit(f"The broker ({running.kind}) has ended. Start it again.")


def coordinator(
    link: "ConnectionOptions",
    id: Id = None,
    state: State = None,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    log_level: str = "info",
) -> None:
    """Count requests, keep time and send the triggers.

    One coordinator leads. Any others stand by.
    """
    limit_threads(1)
    from fedbus.daemon.identity import identity
    from fedbus_coordinator.coordinator import Coordinator

    link.require("coordinator")
    with identity("coordinator", link, id, state) as me:
        roles = [Coordinator(me.id, link.topics, folder=me.folder)]
        with monitoring(roles, link.fleet_name, metrics_host, metrics_port):
            me.serve(roles)


def server(
    link: "ConnectionOptions",
    id: Id = None,
    state: State = None,
    site: Annotated[
        str | None, option("--site", "NAME", "The same for all servers on one broker.")
    ] = None,
    coordinator: Annotated[bool, option("--coordinator", None, "Run a coordinator too.")] = False,
    keep: Annotated[int, option("--keep", "N", "How many models to keep.", min=1)] = 10,
    test: Annotated[
        Path | None, option("--test", "FILE", "Score each round's model on this data.")
    ] = None,
    trainer: Annotated[
        str | None, option("--trainer", "FILE.py:NAME", "Its `evaluate` scores --test.")
    ] = None,
    chunk_size: Annotated[
        str | None, option("--chunk-size", "SIZE", "The most data in a message, such as 120KiB.")
    ] = None,
    max_rate: Annotated[
        str | None,
        option(
            "--max-rate", "SIZE", "Bytes a second for this server and its devices, such as 2MB."
        ),
    ] = None,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    log_level: str = "info",
) -> None:
    """Sum the devices' updates and store the model."""
    limit_threads(1)
    from fedbus.daemon.identity import identity
    from fedbus_broker.shell.throttle import Throttle
    from fedbus_coordinator.coordinator import Coordinator
    from fedbus_core import limits
    from fedbus_fl_server.server import Server

    link.require("server")
    if coordinator and link.member and not link.member.coordinates:
        raise FedbusError(
            f"The kit {link.member.folder} does not let its server coordinate. Leave out "
            "--coordinator, or make a kit with `fedbus fleet add DIR server NAME --coordinator`."
        )
    site = link.settle("site", site, "default")
    chunk, throttle = limits.CHUNK_BYTES, None
    if chunk_size is not None:
        chunk = min(chunk, size("--chunk-size", chunk_size, least=limits.KIB))
    if max_rate is not None:
        throttle = Throttle(size("--max-rate", max_rate, least=50_000), link.topics)
        chunk = min(chunk, throttle.chunk)
    judge = None
    if test:
        from fedbus.daemon.evaluator import Evaluator
        from fedbus_edge_client.training.custom_trainer import CustomTrainer

        judge = Evaluator(test, CustomTrainer.load(trainer) if trainer else None).or_nothing
    with identity("server", link, id, state) as me:
        role = Server(
            me.id, link.topics, me.folder, site=site, keep=keep, largest_chunk=chunk, judge=judge
        )
        hosted = [Coordinator(me.id, link.topics, host=me.id)] if coordinator else []
        with monitoring([role, *hosted], link.fleet_name, metrics_host, metrics_port):
            me.serve([role, *hosted], throttle)


def agent(
    link: "ConnectionOptions",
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
    link.require("device", "enrolment")
    if data is None and trainer is None:
        raise FedbusError("An agent needs something to train on. Give --data PATH or --trainer.")
    if data and not os.path.exists(data := data.expanduser().absolute()):
        raise FedbusError(f"There is no {data}. Give --data a file or a folder that exists.")
    if threads or not trainer:
        limit_threads(threads or 1)
    from fedbus.daemon.identity import identity
    from fedbus_edge_client.agent import Agent
    from fedbus_edge_client.training.custom_trainer import CustomTrainer
    from fedbus_edge_client.training.onnx_trainer import OnnxTrainer

    tags = [name.strip() for names in tag or () for name in names.split(",") if name.strip()]
    learner = CustomTrainer.load(trainer) if trainer else OnnxTrainer(threads or 1)
    with identity("agent", link, id, state) as me:
        allowed = allowance(only_if, daily_bytes, me.folder)
        role = Agent(
            me.id, link.topics, learner, data=data, folder=me.folder, tags=tags, allowance=allowed
        )
        me.serve([role])


def limit_threads(count: int) -> None:
    """Call it before numpy loads. Its BLAS would keep a spinning thread on each core."""
    for library in ("OPENBLAS_NUM", "OMP_NUM", "MKL_NUM", "VECLIB_MAXIMUM"):
        os.environ.setdefault(f"{library}_THREADS", str(count))
