"""The commands that run until they are stopped."""

import math
import os
import re
import subprocess
import tomllib
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from fedbus.cli.options import Embedded, MetricsHost, MetricsPort, Trainer, option, size, tag_names
from fedbus.cli.sensor_options import SensorOptions
from fedbus_core.errors import DeviceError, FedbusError

if TYPE_CHECKING:
    from fedbus.client.connection import ConnectionOptions
    from fedbus_core import task
    from fedbus_core.machine.folder import Folder
    from fedbus_core.machine.role import Role
    from fedbus_edge_client.limits import DeviceLimits

Id = Annotated[
    str | None, option("--id", "ID", "By default one is made at first start, and then kept.")
]
State = Annotated[
    Path | None,
    option("--state", "DIR", "The state folder. By default under ~/.local/state/fedbus."),
]
OnlyIf = Annotated[
    str | None,
    option("--only-if", "COMMAND", "Train only when this shell command exits with 0 within 3 s."),
]
DailyBytes = Annotated[
    str | None,
    option("--daily-bytes", "SIZE", "The most for models and updates in a UTC day, such as 20MB."),
]

CONDITION_SECONDS = 3.0  # an invitation lapses after five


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
    connection: "ConnectionOptions",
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

    connection.require("coordinator")
    with identity("coordinator", connection, id, state) as me:
        role = Coordinator(
            me.id, connection.topics, folder=me.folder, vouch=me.vouch, is_revoked=me.is_revoked
        )
        with _monitoring([role], connection.fleet_name, metrics_host, metrics_port):
            me.serve([role])


def server(
    connection: "ConnectionOptions",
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
    max_throughput: Annotated[
        str | None,
        option("--max-throughput", "SIZE", "The broker's limit on bytes a second, each way."),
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
    from fedbus_coordinator.coordinator import Coordinator
    from fedbus_core import limits
    from fedbus_fl_server.server import Server

    connection.require("server")
    if coordinator and connection.kit and not connection.kit.coordinates:
        raise FedbusError(
            f"The kit {connection.kit.folder} does not let its server coordinate. Leave out "
            "--coordinator, or make a kit with `fedbus fleet add DIR server NAME --coordinator`."
        )
    site = connection.settle("site", site, "default")
    chunk = limits.CHUNK_BYTES
    if chunk_size is not None:
        chunk = min(chunk, size("--chunk-size", chunk_size, least=limits.KIB))
    cap = math.inf if max_rate is None else size("--max-rate", max_rate, least=50_000)
    throughput = size("--max-throughput", max_throughput, least=50_000) if max_throughput else None
    if throttle := connection.throttle(cap, throughput):
        chunk = min(chunk, throttle.chunk)
    evaluator = None
    if test:
        from fedbus.daemon.evaluator import Evaluator
        from fedbus_edge_client.training.loading import load_trainer

        evaluator = Evaluator(test, load_trainer(trainer) if trainer else None).or_nothing
    with identity("server", connection, id, state) as me:
        role = Server(
            me.id,
            connection.topics,
            me.folder,
            site=site,
            keep=keep,
            largest_chunk=chunk,
            evaluate=evaluator,
            vouch=me.vouch,
        )
        hosted = (
            [Coordinator(me.id, connection.topics, host=me.id, is_revoked=me.is_revoked)]
            if coordinator
            else []
        )
        with _monitoring([role, *hosted], connection.fleet_name, metrics_host, metrics_port):
            me.serve([role, *hosted], throttle)


def agent(
    connection: "ConnectionOptions",
    sensors: SensorOptions,
    id: Id = None,
    state: State = None,
    data: Annotated[
        Path | None, option("--data", "PATH", "A CSV or .npz file, or a folder of them.")
    ] = None,
    trainer: Trainer = None,
    node_config: Annotated[
        str, option("--node-config", "PAIRS", 'For a Flower client, as "partition-id=0 ...".')
    ] = "",
    tag: Annotated[
        list[str] | None, option("--tag", "NAME", "For jobs that ask for tags. Give any number.")
    ] = None,
    threads: Annotated[
        int | None, option("--threads", "N", "Cores to train on. Built-in trainer: 1.", min=1)
    ] = None,
    only_if: OnlyIf = None,
    daily_bytes: DailyBytes = None,
    on_release: Annotated[
        str | None,
        option("--on-release", "COMMAND", "A shell command to run when a new model is in place."),
    ] = None,
    secure_only: Annotated[
        bool, option("--secure-only", None, "Send no update or score without a mask.")
    ] = False,
    spare_flash: Annotated[
        bool, option("--spare-flash", None, "Write nothing to disk in a round.")
    ] = False,
    record_limit: Annotated[
        str, option("--record-limit", "SIZE", "The recording's cap on disk. The oldest goes first.")
    ] = "100MB",
    log_level: str = "info",
) -> None:
    """Train on this device's data.

    The released model is kept in the state folder, as NAME.onnx or NAME.npz. The name is
    "model" unless the job gives another.
    """
    connection.require("device", "enrolment")
    if sensors.record:
        if data is None:
            raise FedbusError("--record needs a folder to write in. Give --data FOLDER.")
    elif data is None and trainer is None:
        raise FedbusError("An agent needs something to train on. Give --data PATH or --trainer.")
    if spare_flash and daily_bytes is not None:
        raise FedbusError(
            "--daily-bytes writes its count in each round, so that a reboot does not reset it, "
            "and --spare-flash forbids that. Give one of them."
        )
    data = data and data.expanduser().absolute()
    if data and not sensors.record and not os.path.exists(data):
        raise FedbusError(f"There is no {data}. Give --data a file or a folder that exists.")
    if threads or not trainer:
        limit_threads(threads or 1)
    from fedbus.client.connection import plain_client_id
    from fedbus.daemon.identity import identity
    from fedbus.daemon.on_release import run_on_release
    from fedbus_edge_client.agent import Agent
    from fedbus_edge_client.installer import OnRelease
    from fedbus_edge_client.landmarks import Landmarks

    settings = node_settings(node_config)
    if daily_bytes is not None:
        connection = replace(connection, daily_bytes=size("--daily-bytes", daily_bytes))
    with identity("agent", connection, id, state) as me, ExitStack() as stack:
        released: OnRelease | None = None
        if on_release:
            released = partial(run_on_release, on_release, me.folder.path)
        if data and sensors.record:
            from fedbus.daemon.sensors import on_sensor_broker

            gateway = on_sensor_broker(
                sensors.broker(connection),
                plain_client_id(connection.topics, "sensors", me.id),
                sensors.filters(connection),
                data,
                size("--record-limit", record_limit, least=1_000_000),
                me.folder.path if sensors.predict else None,
                released,
            )
            released = stack.enter_context(gateway)
        Landmarks.of_agent = Landmarks(me.folder)
        learner = _trainer(trainer, me.folder.path / "trainer", settings, threads or 1)
        limits = device_limits(only_if, daily_bytes, me.folder)
        role = Agent(
            me.id,
            connection.topics,
            learner,
            data=data,
            folder=me.folder,
            tags=tag_names(tag),
            device_limits=limits,
            on_release=released,
            secure_only=secure_only or bool(connection.kit and connection.kit.secure_only),
            spare_flash=spare_flash,
            check_holders=me.check_holders,
        )
        me.serve([role])


def _trainer(
    spec: str | None, state: Path, settings: dict[str, Any], threads: int
) -> "task.Trainer":
    """The user's own is run now, so that its faults show at the start."""
    if spec:
        from fedbus_edge_client.training.loading import load_trainer

        return load_trainer(spec, state, settings)
    import structlog

    from fedbus_core.onnx.session import require_onnxruntime
    from fedbus_edge_client.training.built_in import BuiltInTrainer

    try:
        require_onnxruntime()
    except DeviceError as error:
        structlog.get_logger().warning("can do trees and statistics only", cause=str(error))
    return BuiltInTrainer(threads)


def node_settings(pairs: str) -> dict[str, Any]:
    """From Flower's form: `key=value` with spaces between, and each value as in TOML."""
    try:
        return tomllib.loads("\n".join(re.findall(r"""(?:[^\s"']|"[^"]*"|'[^']*'|["'])+""", pairs)))
    except tomllib.TOMLDecodeError:
        raise FedbusError(
            f"--node-config cannot be read: {pairs}. Write it as \"partition-id=0 site='north'\"."
        ) from None


def limit_threads(count: int) -> None:
    """Caps the threads of BLAS, which would spin on every core. Call it before numpy loads."""
    for library in ("OPENBLAS_NUM", "OMP_NUM", "MKL_NUM", "VECLIB_MAXIMUM"):
        os.environ.setdefault(f"{library}_THREADS", str(count))


def _monitoring(
    roles: Sequence["Role"], fleet: str, host: str, port: int | None
) -> AbstractContextManager[None]:
    """Serves /metrics and /health during the block, if a port is given."""
    if port is None:
        return nullcontext()
    from fedbus.daemon.health import monitored

    return monitored(roles, fleet, host, port)


def device_limits(
    only_if: str | None, daily_bytes: str | None, folder: "Folder"
) -> "DeviceLimits | None":
    """The limits that --only-if and --daily-bytes set, or None if neither is given."""
    if only_if is None and daily_bytes is None:
        return None
    from fedbus_edge_client.limits import DeviceLimits

    most = None if daily_bytes is None else size("--daily-bytes", daily_bytes)
    return DeviceLimits(partial(_succeeds, only_if) if only_if else None, most, folder)


def _succeeds(command: str) -> bool:
    import structlog

    try:
        quiet = subprocess.DEVNULL
        done = subprocess.run(
            command, shell=True, stdin=quiet, stdout=quiet, timeout=CONDITION_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        structlog.get_logger().warning("--only-if failed, so the device sits out", cause=str(error))
        return False
    return done.returncode == 0
