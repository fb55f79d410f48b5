"""Raises alarms on the readings in new.csv, as an application on a device would."""

import json

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("out/model.onnx")
metadata = session.get_modelmeta().custom_metadata_map
features, threshold = json.loads(metadata["features"]), float(metadata["anomaly_threshold"])

table = np.genfromtxt("new.csv", delimiter=",", names=True, dtype=None)
x = np.stack([table[name] for name in features], axis=1).astype(np.float32)
[scores] = session.run(["anomaly_score"], {session.get_inputs()[0].name: x})
alarms = scores > threshold

for state in "ok", "worn", "blocked":
    right = alarms[table["state"] == state] == (state != "ok")
    print(f"{state}: {right.mean():.1%} right")
