"""Runs an agent's gateway on the sensor broker, beside its role in the fleet."""

import asyncio
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from fedbus_broker.mqtt.address import Broker
from fedbus_broker.shell.shell import Shell
from fedbus_broker.shell.workers import Workers
from fedbus_core.release import Release
from fedbus_edge_client.data.recording.layout import FOLDER
from fedbus_edge_client.installer import OnRelease
from fedbus_edge_client.sensors.filters import Filters
from fedbus_edge_client.sensors.gateway import Gateway
from fedbus_edge_client.sensors.part_files import PartFiles

THREADS = 4  # so that a prediction waits neither for the disk nor for a model that is loading


@contextmanager
def on_sensor_broker(
    broker: Broker,
    client_id: str,
    filters: Filters,
    data: Path,
    cap: int,
    models: Path | None,
    on_release: OnRelease | None,
) -> Iterator[OnRelease | None]:
    """Records during the block, and predicts if there is a folder of `models`.

    Yields the function that the agent must call for each release. That calls `on_release` too.
    """
    with closing(PartFiles(data / FOLDER, cap)) as files:
        gateway = Gateway(filters, files)
        if models:
            from fedbus_edge_client.sensors.live.predictor import Predictor

            gateway.predictor = Predictor(gateway, gateway.recorder, models, files.folder)
        shell = Shell([gateway], broker, client_id=client_id, workers=Workers(THREADS))
        with _in_own_thread(shell) as loop:

            def tell_predictor(release: Release, file: str) -> bool:
                assert gateway.predictor
                with suppress(RuntimeError):  # the loop has closed
                    event = gateway.predictor.on_release
                    loop.call_soon_threadsafe(shell.call, gateway, event, release.model)
                return on_release is None or on_release(release, file)

            yield tell_predictor if models else on_release


@contextmanager
def _in_own_thread(shell: Shell) -> Iterator[asyncio.AbstractEventLoop]:
    """Runs the shell on its own thread, so that nothing holds it up, not even a wait to enrol.

    If the shell fails, the process is told to stop, and the error is raised after the block.
    """
    loop, errors = asyncio.new_event_loop(), list[Exception]()

    def run() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(shell.run())
        except Exception as error:
            errors.append(error)
            os.kill(os.getpid(), signal.SIGTERM)

    # SIGTERM must end the block even while the fleet's event loop is not there to handle it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    thread = threading.Thread(target=run, name="fedbus-sensors", daemon=True)
    thread.start()
    try:
        with suppress(KeyboardInterrupt):
            yield loop
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(shell.stop)
        thread.join()
        if errors:
            raise errors[0]
