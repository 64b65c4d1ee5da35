"""In worker processes, lets the CPU stand in for CUDA, and notes in $STANDIN/sessions what was asked of it.

While the file $STANDIN/broken-PID exists, every run in that process fails, as after a fatal CUDA error, and
while $STANDIN/broken-UUID does, every run on that GPU. With $STANDIN/no-code, only cuDNN and cuBLAS work.
"""

import json
import os
import sys
from pathlib import Path

LIBRARIES = {"Conv", "FusedConv", "MatMul", "FusedMatMul", "Gemm", "Softmax", "ReduceSum"}

if "inferq_worker.main" in sys.orig_argv and "-m" in sys.orig_argv:
    import onnx
    import onnxruntime

    folder, allocate = Path(os.environ["STANDIN"]), onnxruntime.OrtValue.ortvalue_from_shape_and_type

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **rest):
            if providers != ["CPUExecutionProvider"]:
                self.asked = [name for name, _ in providers]
                with (folder / "sessions").open("a") as file:
                    print(json.dumps(dict(providers)), file=file)
                if cache := dict(providers).get("TensorrtExecutionProvider", {}).get("trt_engine_cache_path"):
                    self._load_engine(Path(cache, "model.engine"))
            weights = onnx.load(model).graph.initializer if isinstance(model, Path) else ()
            self.half = any(each.data_type == onnx.TensorProto.FLOAT16 for each in weights)
            optimised = folder / f"optimised-{os.getpid()}.onnx"
            if no_code := (folder / "no-code").exists():
                options.optimized_model_filepath = str(optimised)
            super().__init__(model, options, providers=["CPUExecutionProvider"], **rest)
            self.lacking = no_code and {node.op_type for node in onnx.load(optimised).graph.node} - LIBRARIES

        def _load_engine(self, engine):
            if engine.exists() and engine.read_text() != "whole":
                raise RuntimeError(f"TensorRT EP could not deserialize engine from cache: {engine}")
            engine.write_text("whole")

        def get_providers(self):
            return self.asked

        def _check(self):
            if self.lacking:
                raise RuntimeError("CUDA error cudaErrorNoKernelImageForDevice:no kernel image is available")
            if any((folder / f"broken-{each}").exists() for each in (os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"])):
                raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")

        def run(self, *arguments):
            self._check()
            results = super().run(*arguments)
            # The CPU computes an fp16 graph in fp32, and so would never overflow.
            return [each.astype("float16").astype(each.dtype) for each in results] if self.half else results

        def run_with_iobinding(self, *arguments):
            self._check()
            return super().run_with_iobinding(*arguments)

    onnxruntime.InferenceSession = Session
    onnxruntime.preload_dlls = lambda: None
    onnxruntime.OrtValue.ortvalue_from_shape_and_type = staticmethod(lambda shape, dtype, _: allocate(shape, dtype))
