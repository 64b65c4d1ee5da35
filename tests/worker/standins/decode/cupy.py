"""As much of CuPy as inferq uses, on the host. A kernel's source is compiled as C++, and its threads run in turn."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

PRELUDE = """#include <cmath>
#define __device__
#define __global__
struct Index { int x, y; };
thread_local Index blockIdx, blockDim, threadIdx;
"""
LAUNCHER = """
extern "C" void launch(int across, int down, int threads, long long* a) {{
    blockDim.x = threads;
    for (blockIdx.y = 0; blockIdx.y < down; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < across; blockIdx.x++)
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) call({name}, a);
}}
"""
CALL = """#include <utility>
template <class... T, std::size_t... I> void call(void (*f)(T...), long long* a, std::index_sequence<I...>) {
    f((T)a[I]...);
}
template <class... T> void call(void (*f)(T...), long long* a) { call(f, a, std::index_sequence_for<T...>()); }
"""


class ndarray:
    def __init__(self, array):
        self._array = array
        self.data = SimpleNamespace(ptr=array.ctypes.data)

    def get(self):
        return self._array.copy()


def asarray(array):
    return ndarray(np.array(array, order="C"))


def zeros(shape, dtype):
    return ndarray(np.zeros(shape, dtype))


def empty(shape, dtype):
    return ndarray(np.ones(shape, dtype))


@functools.cache
def _compiled(source, name):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        text = PRELUDE + source + CALL + LAUNCHER.format(name=name)
        subprocess.run(["c++", "-O2", "-shared", "-fPIC", "-xc++", "-o", library, "-"], input=text.encode(), check=True)
        return ctypes.CDLL(str(library))


def RawKernel(source, name):
    def launch(grid, block, arguments):
        # CuPy passes a plain int as 64 bits, which would not fit the kernel's parameter.
        assert all(isinstance(each, ndarray | np.int32 | np.uint64) for each in arguments)
        values = np.array([each.data.ptr if isinstance(each, ndarray) else int(each) for each in arguments], np.int64)
        _compiled(source, name).launch(*(*grid, 1)[:2], *block, ctypes.c_void_p(values.ctypes.data))

    return launch


class Stream(contextlib.nullcontext):
    ptr = 0

    def __init__(self, **_):
        super().__init__()

    def record(self):
        pass

    def synchronize(self):
        pass


cuda = SimpleNamespace(Stream=Stream, Event=Stream, get_current_stream=Stream)
