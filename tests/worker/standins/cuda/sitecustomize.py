"""In worker processes, lets the CPU stand in for CUDA, and notes in $STANDIN/sessions what was asked of it.

While the file $STANDIN/broken-PID exists, every run in that process fails, as after a fatal CUDA error.
"""

import json
import os
import sys
from pathlib import Path

if "inferq_worker.process" in sys.orig_argv and "-m" in sys.orig_argv:
    import onnxruntime

    folder, allocate = Path(os.environ["STANDIN"]), onnxruntime.OrtValue.ortvalue_from_shape_and_type

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **rest):
            if providers != ["CPUExecutionProvider"]:
                self.asked = [name for name, _ in providers]
                with (folder / "sessions").open("a") as file:
                    print(json.dumps(dict(providers)), file=file)
            super().__init__(model, options, providers=["CPUExecutionProvider"], **rest)

        def get_providers(self):
            return self.asked

        def _check(self):
            if (folder / f"broken-{os.getpid()}").exists():
                raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")

        def run(self, *arguments):
            self._check()
            return super().run(*arguments)

        def run_with_iobinding(self, *arguments):
            self._check()
            return super().run_with_iobinding(*arguments)

    onnxruntime.InferenceSession = Session
    onnxruntime.preload_dlls = lambda: None
    onnxruntime.OrtValue.ortvalue_from_shape_and_type = staticmethod(lambda shape, dtype, _: allocate(shape, dtype))
