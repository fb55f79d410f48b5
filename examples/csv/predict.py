"""Classifies the readings in new.csv, as an application on a device would."""

import json

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("out/model.onnx")
metadata = session.get_modelmeta().custom_metadata_map
features, classes = json.loads(metadata["features"]), np.array(json.loads(metadata["classes"]))

table = np.genfromtxt("new.csv", delimiter=",", names=True, dtype=None)
x = np.stack([table[name] for name in features], axis=1).astype(np.float32)
[scores] = session.run(None, {session.get_inputs()[0].name: x})
predicted = classes[scores.argmax(axis=1)]

for state in classes:
    print(f"{state}: {np.mean(predicted[table['state'] == state] == state):.1%} right")
