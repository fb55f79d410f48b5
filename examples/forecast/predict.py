"""Forecasts the flow in new.csv, as an application on a device would."""

import json

import numpy as np
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view

session = onnxruntime.InferenceSession("out/model.onnx")
data = json.loads(session.get_modelmeta().custom_metadata_map["fedbus.usage"])["data"]
features, window, horizon = data["features"], data["window"], data["horizon"]

table = np.genfromtxt("new.csv", delimiter=",", names=True)[:400]  # the hours before the pause
rows = np.stack([table[name] for name in features], axis=1).astype(np.float32)  # a gap is NaN
[forecast] = session.run(None, {"input": sliding_window_view(rows[:-horizon], window, axis=0)})

last, truth = table["flow"][window - 1 : -horizon], table["flow"][window - 1 + horizon :]
print(f"forecast: off by {np.nanmean(np.abs(forecast[:, 0] - truth)):.2f}")
print(f"last value: off by {np.nanmean(np.abs(last - truth)):.2f}")
