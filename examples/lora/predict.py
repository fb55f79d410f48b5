"""Classifies notes in words that no site has used, as an application on a device would."""

import numpy as np
import onnxruntime
from notes import CLASSES, NEW_WORDS, notes, tokenise

texts, states = notes(NEW_WORDS)
[scores] = onnxruntime.InferenceSession("out/model.onnx").run(None, tokenise(texts))

for at, state in enumerate(CLASSES):
    print(f"{state}: {np.mean(scores[states == at].argmax(axis=1) == at):.1%} right")
