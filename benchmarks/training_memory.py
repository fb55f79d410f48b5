"""Run by training.py in a fresh process: the peak memory of a device that trains and scores."""

import json
import re
import sys
from pathlib import Path

from fedbus_core.brief import Brief
from fedbus_core.task import Task
from fedbus_edge_client.onnx_trainer import OnnxTrainer

folder = Path(sys.argv[1])
brief, trainer = Brief.decode((folder / "brief").read_bytes()), OnnxTrainer()
for number in range(1, 4):
    weights = brief.manifest.unpack(bytearray((folder / "weights").read_bytes()))
    task = Task(number, "device", folder / "data.npz", {})
    trainer.score(brief, weights, task)
    trainer.train(brief, weights, task)

# getrusage would report the peak of the parent, which holds PyTorch.
peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
imported = sorted({"onnx", "torch"} & sys.modules.keys())
print(json.dumps({"mib": int(peak) / 1024, "imported": imported}))
