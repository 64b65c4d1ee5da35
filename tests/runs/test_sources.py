import bz2
import gzip
import io
import lzma
import os
import random
import tarfile
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferq import InferqError
from inferq.runs.input.compression import zstd
from inferq.runs.packer import content
from tests.runs.reading import entries, sources, table

COMPRESSORS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}
JPEG = b"\xff\xd8\xff\xe0 the rest"


def write_tar(path, members):
    """Or the compressed tar or zip that the path's name calls for."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
        return path
    with COMPRESSORS.get(path.suffix, open)(path, "wb") as file, tarfile.open(fileobj=file, mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def test_a_folder_gives_its_images_in_order_and_counts_the_rest(tmp_path):
    files = {
        "b.JPG": b"not really",
        "a/deep/c.png": b"",
        "no-suffix": JPEG,
        ".hidden.jpg": JPEG,
        ".git/d.jpg": JPEG,
        "Thumbs.db": b"\xd0\xcf",
        "notes.txt": b"hello",
        "out/thumb.jpg": JPEG,
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "self.jpg").symlink_to("self.jpg")
    os.mkfifo(tmp_path / "pipe")
    found = sources(tmp_path, out=tmp_path / "out")
    names = [entry.source for chunk in found.chunks() for entry in chunk.entries]
    assert names == [str(tmp_path / name) for name in ("a/deep/c.png", "b.JPG", "no-suffix")]
    assert found.skipped == 6


@pytest.mark.parametrize("name", ["shard.tar", *(f"shard.tar{each}" for each in COMPRESSORS), "shard.zip"])
def test_a_webdataset_tar_gives_images_with_their_texts(tmp_path, name):
    members = {"x/001.txt": b"a cat", "x/001.jpg": JPEG, "x/002.png": b"png", "x/002.cls": b"7", "x/._002.png": b""}
    path = write_tar(tmp_path / name, members)
    assert table(path) == [
        {"source": f"{path}#x/001.jpg", "key": "x/001", "txt": "a cat", "cls": None},
        {"source": f"{path}#x/002.png", "key": "x/002", "txt": None, "cls": "7"},
    ]
    assert list(map(content, entries(path))) == [JPEG, b"png"]
    assert entries(path, max_image_bytes=8)[0].problem[0] == "too_large"


SAMPLES = [
    "a.jpg",
    "a.txt",
    "cat.1.jpg",
    "cat.1.txt",
    "cat.2.jpg",
    "p.left.png",
    "p.right.png",
    "p.txt",
    "z.jpg.txt",
    "z.jpg",
]


@given(st.permutations(SAMPLES))
def test_captions_find_their_images_in_any_order(tmp_path_factory, names):
    path = write_tar(tmp_path_factory.getbasetemp() / "any.tar", {name: name.encode() for name in names})
    assert {row["source"].partition("#")[2]: (row["key"], row["txt"]) for row in table(path)} == {
        "a.jpg": ("a", "a.txt"),
        "cat.1.jpg": ("cat.1", "cat.1.txt"),
        "cat.2.jpg": ("cat.2", None),
        "p.left.png": ("p", "p.txt"),
        "p.right.png": ("p", "p.txt"),
        "z.jpg": ("z", "z.jpg.txt"),
    }


def test_tars_joined_end_to_end_lose_nothing(tmp_path):
    tars = [write_tar(tmp_path / "a.tar", {"0.jpg": JPEG, "0.txt": text}).read_bytes() for text in (b"one", b"two")]
    (tmp_path / "both.tar").write_bytes(b"".join(tars))
    assert [row["txt"] for row in table(tmp_path / "both.tar")] == ["one", "two"]


@given(st.sampled_from([".tar", ".tar.gz", ".tar.zst", ".zip"]), st.integers(0, 4608) | st.sampled_from([1536, 3072]))
def test_an_archive_that_is_cut_gives_its_whole_images_and_one_failure(tmp_path_factory, suffix, cut):
    members = {f"{number}.jpg": random.Random(number).randbytes(1000) for number in range(3)}
    path = write_tar(tmp_path_factory.getbasetemp() / f"cut{suffix}", members)
    path.write_bytes(path.read_bytes()[:-1][:cut])
    *whole, last = entries(path)
    assert list(map(content, whole)) == list(members.values())[: (cut + 24) // 1536 if suffix == ".tar" else len(whole)]
    assert (last.source, "cut short" in last.problem[1]) == (str(path), True)


def test_a_scan_takes_every_format_and_lists_what_it_cannot_decode(tmp_path):
    for name in ("a.tga", "b.QOI", "c.ico", "d.jxl", "e.CR2", "f.tar.gz"):
        write_tar(tmp_path / name, {"a.jpg": JPEG})
    assert [entry.problem and entry.problem[0] for entry in entries(tmp_path)] == [None] * 3 + ["bad_image"] * 2
    for path in list(tmp_path.glob("[a-e]*")):
        path.unlink()
    assert [entry.source for entry in entries(tmp_path)] == [f"{tmp_path}/f.tar.gz#a.jpg"]


def test_nothing_to_embed_is_an_error(tmp_path):
    (tmp_path / "notes.md").write_text("hello")
    with pytest.raises(InferqError, match=r"no images in .* \(1 other"):
        sources(tmp_path).check()
    with pytest.raises(InferqError, match="neither a URL nor a file"):
        sources("https://shop.example/a.jpg", tmp_path / "missing").check()


def test_a_caller_from_elsewhere_reads_no_local_file_and_no_bucket(tmp_path):
    for name in (tmp_path, tmp_path.as_uri(), "-"):
        with pytest.raises(InferqError) as raised:
            sources(name, read_local=False).check()
        assert raised.value.code == "forbidden"
    with pytest.raises(InferqError) as raised:
        sources("s3://private/list.csv", read_local=False).check()
    assert raised.value.code == "fetch_denied"
