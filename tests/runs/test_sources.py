import io
import os
import tarfile

import pytest

from inferq import InferqError
from tests.runs.reading import entries, sources, table

JPEG = b"\xff\xd8\xff\xe0 the rest"


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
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
    os.mkfifo(tmp_path / "pipe")
    found = sources(tmp_path, out=tmp_path / "out")
    names = [entry.source for chunk in found.chunks() for entry in chunk.entries]
    assert names == [str(tmp_path / name) for name in ("a/deep/c.png", "b.JPG", "no-suffix")]
    assert found.skipped == 5


@pytest.mark.parametrize("name", ["shard.tar", "shard.tar.gz"])
def test_a_webdataset_tar_gives_images_with_their_texts(tmp_path, name):
    members = {"x/001.txt": b"a cat", "x/001.jpg": JPEG, "x/002.png": b"png", "x/002.cls": b"7", "x/._002.png": b""}
    path = write_tar(tmp_path / name, members)
    assert table(path) == [
        {"source": f"{path}#x/001.jpg", "key": "x/001", "txt": "a cat", "cls": None},
        {"source": f"{path}#x/002.png", "key": "x/002", "txt": None, "cls": "7"},
    ]
    assert [entry.data for entry in entries(path)] == [JPEG, b"png"]
    assert entries(path, max_image_bytes=8)[0].problem[0] == "too_large"


def test_a_tar_that_is_cut_short_is_an_error(tmp_path):
    path = write_tar(tmp_path / "shard.tar", {f"{number}.jpg": JPEG * 1000 for number in range(3)})
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(InferqError, match="cut short"):
        entries(path)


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
