"""Classifies the bursts in new.csv, as an application on a device would."""

import json

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("out/model.onnx")
metadata = session.get_modelmeta().custom_metadata_map
features, classes, window = (json.loads(metadata[key]) for key in ("features", "classes", "window"))

bursts = np.genfromtxt("new.csv", delimiter=",", names=True, dtype=None).reshape(-1, window)
x = np.stack([bursts[name] for name in features], axis=1).astype(np.float32)
[scores] = session.run(None, {session.get_inputs()[0].name: x})
predicted = np.array(classes)[scores.argmax(axis=1)]

for state in classes:
    print(f"{state}: {np.mean(predicted[bursts['state'][:, -1] == state] == state):.1%} right")
