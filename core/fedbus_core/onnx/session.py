"""The one way into onnxruntime, which is imported on first use."""

import os
from importlib.util import find_spec
from typing import Any

from fedbus_core.errors import DeviceError

Session = Any  # onnxruntime.InferenceSession, which has no types


def require_onnxruntime() -> None:
    if find_spec("onnxruntime") is None:
        raise DeviceError(
            "no_onnxruntime",
            "ONNX models need onnxruntime: pip install onnxruntime. Where it has no wheel, as on "
            "32-bit ARM, take the system's python3-onnxruntime, or use your own --trainer.",
        )


def open_session(model: bytes, threads: int = 1, *, optimise: bool = True) -> Session:
    from fedbus_core.onnx.protobuf import check_self_contained  # loads numpy

    check_self_contained(model)
    require_onnxruntime()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, at import
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures are raised, so logging them would say it twice
    options.add_session_config_entry("session.load_model_format", "ONNX")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_mem_pattern = False  # its one block would come on top of the first run's memory
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        model, options, providers=["CPUExecutionProvider"], enable_fallback=0
    )
