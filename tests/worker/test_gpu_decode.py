"""Decoding on a GPU. Without one, the kernels' source runs on the host, behind stand-ins for CuPy and nvImageCodec."""

import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from inferq import load_run
from inferq.errors import InferqError
from inferq.specs import Preprocess
from inferq_models.images import geometry, gpu_layout, jpeg
from inferq_models.images.pixels import to_pixels
from inferq_models.runtime.gpu_decode import check
from inferq_worker.host import gpus
from tests.models.kit import encode, photo
from tests.support import graphs
from tests.support.pictures import cosine
from tests.support.processes import until
from tests.worker.conftest import STANDINS

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
CROP = Preprocess(shortest_edge=72, crop=(64, 56), resample=3)
PHOTO = photo(1)
ON_A_GPU = pytest.param("real", marks=[pytest.mark.gpu, pytest.mark.skipif(not gpus.driver(), reason="needs a GPU")])


@pytest.fixture(scope="module", params=["stand-in", ON_A_GPU])
def libraries(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "stand-in":
            patch.syspath_prepend(STANDINS / "decode")
        yield request.param
        for name in ("cupy", "nvidia", "nvidia.nvimgcodec", "inferq_models.runtime.gpu_decode.decoder"):
            sys.modules.pop(name, None)


@pytest.fixture(scope="module")
def decode(libraries):
    decoder = check.open_decoder(48 * 300_000)  # So little that most batches go in several parts.

    def run(files, preprocess=CROP, layouts=None):
        import cupy

        layouts = layouts or [gpu_layout.inspect(each, preprocess, 10**9) for each in files]
        batch = cupy.zeros((len(files), *preprocess.fixed_size, 3), np.uint8)
        cupy.cuda.get_current_stream().synchronize()
        whole = decoder.decode_or_raise(files, np.array(layouts, np.float64), preprocess, batch.data.ptr)
        return batch.get(), whole

    return run


def as_jpeg(picture=PHOTO, turn=1, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = turn
    return encode(picture, "JPEG", exif=exif, **options)


def by_pillow(data, preprocess):
    """The whole picture resized and then cropped, as transformers does it."""
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    height, width = geometry.resized_size(picture.height, picture.width, preprocess)
    rows, columns = preprocess.fixed_size
    top, left = (height - rows) // 2, (width - columns) // 2
    return np.asarray(picture.resize((width, height), preprocess.resample))[top : top + rows, left : left + columns]


def test_the_kernels_compile_for_every_supported_card():
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    source = Path(check.__file__).with_name("kernels.cu").read_bytes()
    for card in (75, 90, 120):
        _, program = nvrtc.nvrtcCreateProgram(source, b"kernels.cu", 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture=sm_{card}".encode()])
        nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
        assert (status, log.strip(b"\0 ")) == (nvrtc.nvrtcResult.NVRTC_SUCCESS, b"")
        nvrtc.nvrtcGetCUBIN(program, code := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
        assert b"resize" in code and b"find_whole" in code
    fields = source.decode().partition("struct Layout {")[2].partition("}")[0]
    assert fields.replace("double", "").replace(";", ",").replace(",", " ").split() == list(gpu_layout.Layout._fields)


@settings(max_examples=120)
@given(
    size=st.tuples(st.integers(40, 400), st.integers(40, 300)),
    turn=st.integers(1, 8),
    subsampling=st.sampled_from([0, 1, 2, "grey"]),
    resample=st.sampled_from(gpu_layout.FILTERS),
    steps=st.sampled_from([CROP, Preprocess(size=(48, 80)), Preprocess(size=(90, 70), crop=(61, 33))]),
)
def test_every_filter_crop_and_orientation_gives_pillows_pixels(decode, size, turn, subsampling, resample, steps):
    picture, preprocess = PHOTO.crop((0, 0, *size)), steps.but(resample=resample)
    data = (
        as_jpeg(picture.convert("L"), turn)
        if subsampling == "grey"
        else as_jpeg(picture, turn, subsampling=subsampling)
    )
    (pixels,), _ = decode([data], preprocess)
    # Where Pillow's two passes go in the other order, their rounding alone makes a quarter of a level.
    assert np.abs(pixels.astype(int) - by_pillow(data, preprocess)).mean() < 0.35


def test_pictures_that_the_cpu_decoded_pass_unchanged_among_the_others(decode):
    ready = np.random.default_rng(0).integers(0, 256, (3, 64, 56, 3), np.uint8)
    coded = [as_jpeg(photo(seed)) for seed in range(6)]
    files = [ready[0].tobytes(), *coded[:5], ready[1].tobytes(), ready[2].tobytes(), coded[5]]
    for resample in gpu_layout.FILTERS:
        preprocess = CROP.but(resample=resample)
        layouts = [gpu_layout.inspect(each, preprocess, 10**9) or gpu_layout.Layout(64, 56) for each in files]
        pixels, whole = decode(files, preprocess, layouts)
        assert whole.all()
        assert np.array_equal(pixels[[0, 6, 7]], ready)
        assert np.array_equal(pixels[[1, 2, 3, 4, 5, 8]], decode(coded, preprocess)[0])


def test_what_is_unsafe_on_a_gpu_stays_on_the_cpu():
    plain = as_jpeg()
    middle = len(plain) // 2
    kept = {
        "progressive": as_jpeg(progressive=True),
        "CMYK": as_jpeg(PHOTO.convert("CMYK")),
        "stored as RGB": as_jpeg(keep_rgb=True),
        "restart markers": as_jpeg(restart_marker_rows=1),
        "no end marker": plain[:-2],
        "a stray marker": plain[:middle] + b"\xff\xd3" + plain[middle:],
        "two files in one": plain[:middle] + plain,
        "no Huffman tables": plain.replace(b"\xff\xc4", b"\xff\xfe"),
        "no quantisation tables": plain.replace(b"\xff\xdb", b"\xff\xfe"),
        "very wide": as_jpeg(Image.new("L", (17_000, 80))),
        "a PNG": encode(PHOTO),
        "empty": b"",
    }
    assert [name for name, data in kept.items() if gpu_layout.inspect(data, CROP, 10**9)] == []
    assert gpu_layout.inspect(plain + b"a trailer \xff\xd8", CROP, 400 * 300)
    assert not gpu_layout.inspect(plain, CROP, 400 * 300 - 1)
    assert not gpu_layout.inspect(plain, CROP.but(shortest_edge=60), 10**9)  # The crop needs a black border.


@settings(max_examples=150)
@given(
    quality=st.integers(10, 100),
    optimize=st.booleans(),
    subsampling=st.integers(0, 2),
    blank=st.sampled_from([0, 150, 290]),
    share=st.floats(0, 0.9),
)
def test_a_cut_file_goes_to_the_cpu_and_shows_no_other_picture(decode, quality, optimize, subsampling, blank, share):
    picture = PHOTO.copy()
    picture.paste("white", (0, 0, 400, blank))
    data = as_jpeg(picture, quality=quality, optimize=optimize, subsampling=subsampling)
    *_, (_, _, scan) = jpeg.segments(data)
    cut = data[: scan + int(share * (len(data) - scan))].rstrip(b"\xff") + jpeg.END
    if gpu_layout.inspect(cut, CROP, 10**9):
        after = [decode([as_jpeg(Image.new("RGB", (400, 300), colour)), cut]) for colour in ("red", "blue")]
        assert np.array_equal(after[0][0][1], after[1][0][1])
        assert [whole.tolist() for _, whole in after] == [[True, False]] * 2


def test_most_photos_stay_on_the_gpu_and_most_damage_is_noticed(decode, shared):
    random, trusted, missed = np.random.default_rng(0), [], []
    for path in sorted((shared / "photos").iterdir())[::2]:
        data = path.read_bytes()
        trusted.append(decode([data])[1][0])
        at, length = random.integers(len(data) // 4, len(data) - 2), int(2 ** random.uniform(6, 13))
        end = min(at + length, len(data) - 2)
        for damaged in (data[:at] + jpeg.END, data[:at] + data[end:], data[:at] + bytes(end - at) + data[end:]):
            try:
                to_pixels(damaged, CROP, max_pixels=10**9, name="")
            except InferqError:
                missed.append(bool(gpu_layout.inspect(damaged, CROP, 10**9) and decode([damaged])[1][0]))
    print(f"{sum(trusted)} of {len(trusted)} photos trusted; {sum(missed)} of {len(missed)} damaged files missed")
    assert np.mean(trusted) > 0.85
    assert np.mean(missed) < 0.06


@pytest.mark.parametrize(
    ("fault", "words"),
    [("no-engine", None), ("coarse", "4:2:0 picture differed"), ("leaky", "a damaged picture")],
)
def test_a_decoder_is_opened_only_if_it_is_right(libraries, monkeypatch, fault, words):
    if libraries == "real":
        pytest.skip("needs a decoder that can be made faulty")
    monkeypatch.setenv("STANDIN_FAULT", fault)
    if words is None:
        assert check.open_decoder(0)
    else:
        with pytest.raises(InferqError, match=f"on the CPU: on the JPEG engine, .*{words}.*; on CUDA cores"):
            check.open_decoder(0)


def test_a_run_shares_its_pictures_between_gpu_and_cpu(gpu_workers, origin, tmp_path):
    q, _ = gpu_workers("--gpus", "0", "--workers", "1", count=1, decode=True)
    small = [photo(seed).resize((64, 48)) for seed in range(5)]
    kinds = [as_jpeg(each) for each in small] + [encode(small[0]), as_jpeg(small[1], progressive=True)]
    files = [kinds[row % len(kinds)] for row in range(600)]
    files[300] = files[500] = as_jpeg()[:9000].rstrip(b"\xff") + jpeg.END
    (tmp_path / "in").mkdir()
    for row, data in enumerate(files):
        (tmp_path / f"in/{row:03}.jpg").write_bytes(data)

    def on_gpu():
        counts = list(map(int, (tmp_path / "decoded").read_text().split()))
        (tmp_path / "decoded").write_text("")
        return sum(counts)

    def run(name):
        q.bulk(tmp_path / "in", tmp_path / name, "light").wait(120)
        vectors, table = load_run(tmp_path / name)
        assert {*range(600)} - {*table["row"].to_pylist()} == {300, 500}
        assert (tmp_path / name / "failures.csv").read_text().count("truncated or damaged JPEG") == 2
        expected = {data: graphs.light_embedding(data) for data in kinds}
        assert (
            min(map(cosine, vectors, (expected[files[row]] for row in table["row"].to_pylist()), strict=True)) > 0.9999
        )

    on_gpu()
    q.embed(kinds[0], "light", reuse=False).result(60)
    assert on_gpu() == 0
    run("out")
    assert 100 < on_gpu() < 600 * 5 / 7
    for job in q.embed_many([kinds[0]] * 200, "light", reuse=False):
        assert cosine(job.result(60), graphs.light_embedding(kinds[0])) > 0.9999
    assert on_gpu() > 0
    (tmp_path / "no-memory").touch()
    run("out-of-memory")


@pytest.mark.skipif(bool(gpus.driver()), reason="needs a machine without a GPU")
@pytest.mark.parametrize(
    ("options", "words"), [({}, "a library does not load"), ({"decode": True, "STANDIN_FAULT": "coarse"}, "differed")]
)
def test_status_and_doctor_say_why_the_cpu_decodes(gpu_workers, cli, options, words):
    q, reports = gpu_workers("--gpus", "0", "--workers", "1", count=1, **options)
    assert q.embed(as_jpeg(), "light", reuse=False).wait(60).state == "succeeded"
    (note,) = until(lambda: reports()[0].notes)
    assert note.startswith("JPEGs are decoded on the CPU: ") and words in note
    assert note in cli("status").stdout
    assert note in [each["detail"] for each in json.loads(cli("doctor", "--json", status=None).stdout)]
