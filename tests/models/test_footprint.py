"""What a header says that decoding will take, against what it really takes."""

import io
import json
import struct
import subprocess
import sys

import pytest
from PIL import Image

from inferq.specs import Preprocess
from inferq_models.images.pixels import NeedsMemory, to_pixels

SIZE = 3000, 2000
ONE_STRIP = {"compression": "tiff_adobe_deflate", "strip_size": 1 << 30}
KINDS = {
    "baseline.jpg": ("RGB", {}),
    "progressive.jpg": ("RGB", {"progressive": True, "subsampling": 0}),
    "cmyk.jpg": ("CMYK", {"progressive": True}),
    "rgb.png": ("RGB", {}),
    "alpha.png": ("LA", {}),
    "deep.png": ("I;16", {}),
    "clear.gif": ("P", {"transparency": 0, "disposal": 2}),
    "float.tif": ("F", ONE_STRIP),
    "strip.tif": ("RGB", ONE_STRIP),
    "lossless.webp": ("RGBA", {"lossless": True, "method": 0}),
    "alpha.avif": ("RGBA", {"speed": 10, "subsampling": "4:4:4"}),
    "whole.jp2": ("RGB", {}),
    "tiled.jp2": ("RGB", {"tile_size": (512, 512)}),
}
MEASURE = """
import json, os, pathlib, re, sys
from inferq.specs import Preprocess
from inferq_models.images import pillow, pixels

def status(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

pillow._rarer_formats()
for path in pathlib.Path(sys.argv[1]).iterdir():
    if os.fork():
        os.wait()
        continue
    data, allowed, before = path.read_bytes(), 0, status("VmRSS")
    while True:
        try:
            pixels.to_pixels(data, Preprocess(size=(224, 224)), max_pixels=10**8, name="", max_bytes=allowed)
            break
        except pixels.NeedsMemory as need:
            allowed = need.count
    print(json.dumps([path.name, status("VmHWM") - before, allowed]), flush=True)
    os._exit(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_estimate_covers_the_real_peak_and_is_not_far_above_it(tmp_path):
    for name, (mode, options) in KINDS.items():
        Image.new(mode, SIZE).save(tmp_path / name, **options)
    lines = subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path], text=True).splitlines()
    found = {name: (peak, allowed) for name, peak, allowed in map(json.loads, lines)}
    assert found.keys() == KINDS.keys()
    assert not {name: pair for name, pair in found.items() if not pair[0] <= pair[1] <= 2 * pair[0] + 10e6}
    assert found["baseline.jpg"][1] < 16e6


def encoded(mode, kind, **options):
    Image.new(mode, SIZE).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_what_pillow_paints_as_it_opens_a_file_is_asked_for_first(monkeypatch):
    png = encoded("1", "PNG")
    icon = struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(png), 22) + png
    animation = encoded("RGBA", "PNG", save_all=True, append_images=[Image.new("RGBA", SIZE, "red")], disposal=1)
    gif = encoded("P", "GIF", disposal=2)
    monkeypatch.setattr(Image, "open", None)
    for data in icon, animation, gif[:6] + b"\1\0\1\0" + gif[10:]:
        with pytest.raises(NeedsMemory):
            to_pixels(data, Preprocess(size=(8, 8)), max_pixels=10**8, name="", max_bytes=5_000_000)
