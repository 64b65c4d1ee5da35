"""Images that a program holds in memory, and `encode`."""

import asyncio
import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageOps

import inferq
from inferq.submission import submit
from inferq.submission.images import file_of
from tests.models.kit import decode
from tests.models.kit import encode as saved
from tests.support.graphs import light_embedding
from tests.support.pictures import cosine, picture
from tests.support.processes import until
from tests.support.stacks import bucket_keys, redis_of

PHOTO = Image.open(io.BytesIO(picture(1))).convert("RGB")
RGB = np.asarray(PHOTO)


def seen(image):
    return decode(file_of(image, 10**8))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1", "CMYK", "I;16", "F"])
def test_a_pillow_image_is_seen_as_its_file_would_be(mode):
    image = (PHOTO.convert("L") if mode in ("I;16", "F") else PHOTO).convert(mode)
    if mode.endswith("A"):
        image.putalpha(PHOTO.getchannel(0))
    elif mode == "P":
        image.info["transparency"] = image.getpixel((0, 0))
    file = saved(image, "TIFF" if mode in ("CMYK", "F") else "PNG")
    assert np.array_equal(seen(image), decode(file))
    assert np.array_equal(seen(Image.open(io.BytesIO(file))), decode(file))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_pillow_image_is_turned_upright_once(kind):
    exif = Image.Exif()
    exif[274] = 6
    file = saved(PHOTO, kind, exif=exif)
    for step in (lambda image: image, lambda image: image.convert("RGB"), ImageOps.exif_transpose):
        assert np.abs(seen(step(Image.open(io.BytesIO(file)))).astype(int) - decode(file)).mean() < 1


def test_a_pillow_image_that_was_changed_is_not_taken_from_its_file():
    image = Image.open(io.BytesIO(picture(1, kind="JPEG")))
    image.paste("red", (0, 0, *image.size))
    assert (seen(image) == (255, 0, 0)).all()


@pytest.mark.parametrize(
    "array",
    [
        RGB,
        RGB.transpose(2, 0, 1),
        np.asfortranarray(RGB),
        RGB.astype(np.int64),
        RGB.astype(np.uint16) * 257,
        RGB / 255,
        RGB.astype(np.float32),
        np.dstack([RGB, np.full(RGB.shape[:2], 255, np.uint8)]),
        np.frombuffer(picture(1), np.uint8),
    ],
)
def test_an_array_in_any_usual_form(array):
    assert np.array_equal(seen(array), RGB)


def test_grey_and_transparent_arrays():
    assert np.array_equal(seen(RGB[..., 0]), RGB[..., [0, 0, 0]])
    layered = np.dstack([RGB, RGB[..., 1]])
    assert np.abs(seen(layered).astype(int) - seen(Image.fromarray(layered))).max() <= 1


@pytest.mark.parametrize(
    ("image", "words"),
    [
        ((RGB / 255 - 0.45) / 0.22, "leave normalising"),
        (RGB / 127.5 - 1, "leave normalising"),
        (RGB * np.nan, "values run"),
        (RGB[None], r"given: uint8 \[1, 80, 96, 3\]"),
        (io.StringIO("x"), "open as text"),
        (Image.open(io.BytesIO(picture(1)[:999])), "Pillow cannot read"),
        (7, "given: int"),
    ],
)
def test_what_is_no_image_is_refused(image, words):
    with pytest.raises(inferq.InferqError, match=words):
        file_of(image, 10**8)


def test_embed_takes_them_all(q, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(1))
    PHOTO.save(just_written := io.BytesIO(), "PNG")
    with (tmp_path / "a.png").open("rb") as file:
        uri = "data:image/png;base64," + base64.encodebytes(picture(1)).decode()
        jobs = [q.embed(uri, "light"), *q.embed_many([PHOTO, PHOTO, RGB, file, file, just_written], "light")]
    assert all(cosine(job.result(30), light_embedding(picture(1))) > 0.9999 for job in jobs)
    with pytest.raises(inferq.InferqError, match="For one image, call embed"):
        q.embed_many(RGB, "light")
    with pytest.raises(inferq.InferqError, match="lacks a scheme"):
        q.embed("www.shop.example/a.jpg", "light")


def test_encode_gives_one_array_in_order_and_leaves_nothing_behind(q, origin, capsys):
    before = {each.id for each in q.jobs(limit=1000)}
    vectors = q.encode((origin.url(n % 50) if n % 2 else picture(n % 50) for n in range(600)), "light")
    assert (vectors.shape, vectors.dtype, capsys.readouterr().err) == ((600, 24), np.float32, "")
    assert all(cosine(vector, light_embedding(picture(n % 50))) > 0.999 for n, vector in enumerate(vectors))
    assert {each.id for each in q.jobs(limit=100)} <= before
    assert q.encode(np.stack([RGB] * 2), "light", progress=True).shape == (2, 24)
    assert "2/2" in capsys.readouterr().err
    assert q.encode([], "light").shape == (0, 24)


def test_encode_takes_pictures_past_redis_in_few_files_and_keeps_none(q, stack, origin, monkeypatch):
    sides = [1000, 200, 500, 64, 580] * 6  # The largest travel alone.
    items = [np.asarray(Image.open(io.BytesIO(picture(n))).resize((side, side))) for n, side in enumerate(sides)]
    items[3] = origin.url(3)
    alone = [q.embed(each, "light", store=False).result(30) for each in items]
    before, staged, stage = bucket_keys(stack, "staging/"), [], submit.stage
    monkeypatch.setattr(submit, "stage", lambda *given: staged.append(given[2]) or stage(*given))
    received = redis_of(stack).info("stats")["total_net_input_bytes"]
    assert np.allclose(q.encode(items, "light"), alone, atol=1e-4)
    assert redis_of(stack).info("stats")["total_net_input_bytes"] - received < 1_000_000
    assert 6 < len(staged) < 12
    until(lambda: bucket_keys(stack, "staging/") <= before)


@pytest.mark.parametrize("bad", [b"", b"no picture"])
def test_encode_names_a_bad_file_among_those_that_travel_together(q, bad):
    large = np.asarray(PHOTO.resize((400, 400)))
    with pytest.raises(inferq.JobFailed, match=r"^Item 2: ") as raised:
        q.encode([large, large, bad, large], "light")
    assert raised.value.code == "bad_image"


def test_encode_names_the_item_that_failed_and_cancels_the_rest(q, origin):
    with pytest.raises(inferq.JobFailed, match=r"^Item 1: .*404") as raised:
        q.encode([picture(0), origin.base + "/gone", origin.silent()], "light")
    assert raised.value.code == "fetch_failed"
    assert next(each for each in q.jobs() if each.source == origin.silent()).state == "cancelled"
    for items, words in ((["cat.jpg"], "Item 0: .*pass a Path"), (RGB, "takes a list"), ("text", "takes a list")):
        with pytest.raises(inferq.InferqError, match=words):
            q.encode(items, "light")


def test_encode_takes_texts(q, text_models):
    words = [f"red {'cat ' * (n % 7)}" for n in range(300)] + ["a.jpg"]

    async def encoded():
        async with inferq.AsyncClient(q.settings) as client:
            return await client.encode(words, "words")

    assert np.allclose(asyncio.run(encoded()), q.embed_text(words, "words").result(30), atol=1e-5)
