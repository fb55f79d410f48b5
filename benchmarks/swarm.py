"""Many agents in one process, each on its own connection.

python -m benchmarks.swarm FILE.py:NAME FIRST END [STATE_FOLDER]

The words of SWARM_TAGS are dealt out as tags, one to each agent. With SWARM_KITS, each agent has
the kit of its name in that folder, and needs a state folder to keep its certificate in. With
SWARM_DATA, each has the CSV file of its name in that folder. A trainer of "" is the built-in one.
"""

import asyncio
import gc
import os
import signal
import sys
from pathlib import Path

from fedbus.client.connection import ConnectionOptions
from fedbus.daemon import logs
from fedbus.daemon.state_folder import StateFolder
from fedbus.fleet.credentials import Credentials
from fedbus.fleet.kit import Kit
from fedbus_broker.local.child_process import allow_many_files
from fedbus_broker.shell.process_tuning import prepare_process
from fedbus_broker.shell.workers import Workers
from fedbus_edge_client.agent import Agent
from fedbus_edge_client.training.loading import load_trainer
from fedbus_edge_client.training.onnx_trainer import OnnxTrainer


def enrolled(kits, id, folder):
    """The connection of an agent with a kit, and the renewer that runs beside it."""
    kit = Kit.read(Path(kits, id))
    credentials = Credentials(ConnectionOptions(kit=kit), kit, id, folder)
    credentials.obtain()
    return credentials.connection(), [credentials.renewer()]


async def main(trainer, first, end, state=None):
    plain, kits = ConnectionOptions(os.environ["FEDBUS_BROKER"]), os.environ.get("SWARM_KITS")
    own, workers = trainer and load_trainer(trainer), Workers(1)
    files = os.environ.get("SWARM_DATA")
    tags = [[tag] for tag in os.environ.get("SWARM_TAGS", "").split()] or [[]]
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, os._exit, 0)
    async with asyncio.TaskGroup() as group:
        for number in range(int(first), int(end)):
            folder = StateFolder(Path(state, f"d{number}")) if state else None
            link, beside = enrolled(kits, f"d{number}", folder) if kits else (plain, [])
            data = Path(files, f"d{number}.csv") if files else None
            agent = Agent(
                f"d{number}",
                link.topics,
                own or OnnxTrainer(),
                data=data,
                folder=folder,
                tags=tags[number % len(tags)],
            )
            group.create_task(link.shell([agent], workers, beside=beside).run())
            while number % 50 == 0 and not agent.connected:  # keep within the listen queue
                await asyncio.sleep(0.002)
        gc.freeze()  # a real device's collector does not walk thousands of other agents


if __name__ == "__main__":
    logs.configure("warning")
    allow_many_files()
    prepare_process()
    asyncio.run(main(*sys.argv[1:]))
