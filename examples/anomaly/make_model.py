"""Writes an untrained autoencoder, which squeezes four readings through one number."""

import numpy as np
import onnx

model = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["": 20]>
    autoencoder (float[batch, 4] readings) => (float[batch, 4] rebuilt) {
        code = Gemm(readings, encoder, encoder_bias)
        widened = Gemm(code, hidden, hidden_bias)
        bent = Tanh(widened)
        rebuilt = Gemm(bent, decoder, decoder_bias)
    }
""")
random = np.random.default_rng(0)
for name, shape in {"encoder": (4, 1), "hidden": (1, 16), "decoder": (16, 4)}.items():
    weight, bias = random.normal(0, 0.3, shape), np.zeros(shape[1])
    for key, array in (name, weight), (f"{name}_bias", bias):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), key))
onnx.save(model, "model.onnx")
