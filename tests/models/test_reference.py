"""Real models and real files against what transformers computes."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from inferq.errors import InferqError
from inferq.host.limits import has_bf16
from inferq_models.runtime.auto_precision import Runners
from inferq_models.runtime.backend import Device
from tests.models.kit import cosine, decode, embedder, encode, fused, runner

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def embed(shared, from_hub):
    return embedder(from_hub("facebook/dinov2-small")[0])


def cosines(shared, embed, reference, step=1):
    names = (shared / "reference/photos.txt").read_text().splitlines()
    pairs = list(zip(names, np.load(shared / f"reference/{reference}.npy"), strict=False))[::step]
    return [cosine(embed((shared / "photos" / name).read_bytes()), expected) for name, expected in pairs]


def test_dinov2_matches_on_every_photo(shared, embed):
    assert min(cosines(shared, embed, "dinov2-small")) >= 0.999


def test_dinov2_in_int8_stays_close_on_every_photo(shared, from_hub):
    found = cosines(shared, embedder(from_hub("facebook/dinov2-small", precision="int8")[0]), "dinov2-small")
    assert np.mean(found) >= 0.995
    assert min(found) >= 0.99


@pytest.mark.skipif(not has_bf16(), reason="needs a CPU with bf16")
def test_dinov2_runs_in_bf16_by_default_and_matches_on_every_photo(shared, from_hub):
    (prepared,) = from_hub("facebook/dinov2-small")
    runners = Runners(prepared.spec, prepared.folder, Device())
    assert (runners.usual.precision, runners.note) == ("bf16", None)
    found = cosines(shared, embedder(prepared, loaded=runners.usual), "dinov2-small")
    print(f"mean {np.mean(found):.5f}, lowest {min(found):.5f}")
    assert min(found) >= 0.999


def test_vit_matches_and_keeps_its_classifier(shared, from_hub):
    (vit,) = from_hub("google/vit-base-patch16-224")
    assert min(cosines(shared, embedder(vit), "vit-base-patch16-224")) >= 0.999
    assert len((vit.folder / vit.spec.outputs[1].labels).read_text().splitlines()) == 1000


def test_segment_anything_matches_and_a_click_finds_a_shape(shared, from_hub, tmp_path):
    encoder, decoder = from_hub("facebook/sam-vit-base", name="sam")
    assert (encoder.spec.embedding_shape(), decoder.spec.name) == ((1, 256, 64, 64), "sam-decoder")
    embed = embedder(encoder)
    assert min(cosines(shared, lambda data: embed(data)[..., ::4, ::4], "sam-vit-base", step=2)) >= 0.999

    picture = Image.new("L", (512, 300), 230)
    ImageDraw.Draw(picture).ellipse((300, 50, 460, 210), 40)
    inputs = {
        "image_embeddings": embed(encode(picture)),
        "point_coords": [[[380 * 2, 130 * 2], [0, 0]]],
        "point_labels": [[1, -1]],
        "mask_input": np.zeros((1, 1, 256, 256)),
        "has_mask_input": [0],
        "orig_im_size": [300, 512],
    }
    masks = runner(decoder).run({name: np.asarray(each, np.float32) for name, each in inputs.items()}, ["masks"])
    assert (encoder.spec.auto_precision, decoder.spec.auto_precision) == (True, False)
    assert fused(decoder, tmp_path, {name: np.float32(each) for name, each in inputs.items()})[1] > 0.999999
    found, disc = masks["masks"][0, 0] > 0, np.asarray(picture) == 40
    assert (found & disc).sum() / (found | disc).sum() > 0.95


def test_a_repository_with_its_own_onnx_file(from_hub):
    (text,) = from_hub("Xenova/all-MiniLM-L6-v2", max_batch=8, pooling="mean")
    assert [each.name for each in text.spec.inputs] == ["input_ids", "attention_mask", "token_type_ids"]
    assert (text.spec.max_batch, text.spec.embedding_shape(), text.spec.outputs[-1].shape) == (8, (384,), (-1, 384))


def test_twins(shared, embed):
    twins = sorted((shared / "images/twins").glob("*.expected.png"))
    assert twins
    for expected in twins:
        tricky = expected.with_name(expected.name.removesuffix(".expected.png"))
        assert cosine(embed(tricky.read_bytes()), embed(expected.read_bytes())) >= 0.999, tricky.name


def test_orientations(shared, embed):
    first, *others = (embed(each.read_bytes()) for each in sorted((shared / "images/orientation").glob("*.jpg")))
    assert min(cosine(first, each) for each in others) >= 0.99


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("900-megapixels.png", "too_large", "900 megapixels"),
        ("empty.png", "bad_image", "empty"),
        ("half-downloaded.jpg", "bad_image", "truncated"),
        ("login-page.jpg", "bad_image", "HTML"),
    ],
)
def test_refused(shared, name, code, words):
    with pytest.raises(InferqError, match=words) as caught:
        decode((shared / "images/refused" / name).read_bytes())
    assert caught.value.code == code


def test_pngsuite(shared):
    found = {each.stem: decode(each.read_bytes()) for each in (shared / "images/pngsuite").glob("*.png")}
    for name, picture in found.items():
        assert np.array_equal(picture, found.get(name.replace("basi", "basn"), picture)), name
        assert not name.startswith("tb") or (picture[0, 0] == 255).all(), name
    assert 100 < found["basn0g16"].mean() < 170


def test_heif(shared):
    found = {each.name: decode(each.read_bytes()) for each in (shared / "images/heif").glob("*.hei?")}
    assert found["arrow.heic"].shape == (4032, 3024, 3)
    for name, picture in found.items():
        assert 50 < picture.mean() < 230, name
