"""Several models in one pass, labels, boxes and search."""

import io
import json

import numpy as np
import pytest
from PIL import Image, ImageOps

import inferq
from inferq import InferqError, ModelConfig, TensorConfig
from tests.runs.catalogue import Shop, counts_of
from tests.support import graphs
from tests.support.graphs import light_embedding
from tests.support.pictures import cosine, picture
from tests.support.texts import embedding, sentence

COLOURS = """g (float[N,3,32,32] x) => (float[N,3] logits) {
    means = ReduceMean <keepdims = 0> (x, axes)
    logits = Mul(means, three) }"""
# Its three queries find green for certain, nothing, and probably red.
DETECTOR = """g (float[1,3,32,32] x) => (float[1,3,4] logits, float[1,3,4] pred_boxes) {
    total = ReduceSum <keepdims = 0> (x)
    zero = Sub(total, total)
    logits = Add(scores, zero)
    pred_boxes = Add(boxes, zero) }"""
SCORES = np.float32([[[0, 9, 0, 0], [0, 0, 0, 9], [2, 0, 0, 0]]])
BOXES = np.float32([[[0.25, 0.5, 0.5, 0.2], [0.5, 0.5, 1, 1], [0.9, 0.1, 0.4, 0.2]]])
LABELS = ["red", "green", "blue"]


@pytest.fixture(scope="module", autouse=True)
def models(stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    other, preprocess = graphs.light(folder, seed=1)
    colours = graphs.save(folder / "colours.onnx", COLOURS, axes=[2, 3], three=np.float32(3))
    detector = graphs.save(folder / "detector.onnx", DETECTOR, scores=SCORES, boxes=BOXES)
    classes = ModelConfig(
        outputs=[TensorConfig(name="logits", datatype="FP32", dims=[3], labels=LABELS)], max_batch_size=8
    )
    found = [
        TensorConfig(name=n, datatype="FP32", dims=[1, 3, 4], **more)
        for n, more in (("logits", {"labels": LABELS}), ("pred_boxes", {}))
    ]
    with inferq.Client(stack.settings) as q:
        sources = {
            "other": (other, None),
            "colours": (colours, classes),
            "detector": (detector, ModelConfig(outputs=found)),
        }
        for job in [
            q.models.upload(name, path, preprocess=preprocess, config=config)
            for name, (path, config) in sources.items()
        ]:
            job.result(120)


def saved(image, path, orientation=1):
    """So that it is `image` once it is turned upright."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    for stored in (image, *map(image.transpose, Image.Transpose)):
        stored.save(path, exif=exif, quality=98, subsampling=0)
        upright = ImageOps.exif_transpose(Image.open(path))
        if upright.size == image.size and np.abs(np.int16(upright) - np.int16(image)).mean() < 2:
            return path
    raise AssertionError


@pytest.mark.parametrize("in_s3", [False, True])
def test_several_models_share_each_download(cli, origin, tmp_path, out, s3_out, in_s3):
    shop, out = Shop(origin, tmp_path, 150), s3_out if in_s3 else out
    call = "-m", "light", "-m", "other:1", "-o", out, "--key", "sku", "--update", "--json"
    for downloads in (list(shop.products), ["001"]):
        printed = json.loads(cli("embed", shop.export(), *call).stdout)
        assert [each["model"] for each in printed["runs"]] == ["light:1", "other:1"]
        assert [each["precisions"] for each in printed["runs"]] == [["fp32"]] * 2
        assert sorted(shop.downloads) == downloads
        shop.assert_in(f"{out}/light"), shop.assert_in(f"{out}/other", seed=1)
        shop.products["001"] = 200
    shop.products["002"] = 201
    cli("embed", shop.export(), "-o", f"{out}/other", "--update")
    shop.assert_in(f"{out}/other", seed=1)


@pytest.mark.parametrize("update", [False, True])
def test_a_model_is_added_beside_a_finished_run(q, shop, out, update):
    q.bulk(shop.export(), out / "light", "light").wait(30)
    q.bulk(shop.export(), out, ["other", "light"], update=update).wait(30)
    shop.assert_in(out / "light"), shop.assert_in(out / "other", seed=1)
    assert (counts_of(out / "light")[1:], len(shop.downloads)) == ((0, 0, 0), 12)
    assert q.bulk(shop.export(), out, ["light", "other"]).wait(30).resumed == 12


def test_labels(q, cli, tmp_path, out):
    files = [saved(Image.new("RGB", (40, 30), name), tmp_path / f"{name}.png") for name in ("blue", "red")]
    for update in (False, True):
        q.bulk(files, out, ["light", "colours"], top_k=None if update else 2, update=update).wait(30)
        table = inferq.load_run(out / "colours")[1]
        assert table["top_labels"].to_pylist() == [["blue", "red"], ["red", "green"]]
        np.testing.assert_allclose(
            table["top_scores"].to_pylist(), [np.exp([3, -3]) / np.exp([3, -3, -3]).sum()] * 2, 1e-4
        )
    assert "top_labels" not in inferq.load_run(out / "light")[1].column_names
    assert q.infer("colours", image=files[0], top_k=1).result(30)["logits_labels"].tolist() == [["blue"]]
    assert "['red']" in cli("infer", "colours", files[1], "--top-k", "1").stdout
    assert "red; green; blue" in cli("models", "show", "colours").stdout
    assert json.loads(cli("models", "show", "colours", "--json").stdout)["labels"] == {"logits": LABELS}


def test_an_infer_job_takes_a_url_or_a_large_file(q, origin):
    for image in (origin.url(3), picture(3) + bytes(300_000)):
        assert cosine(q.infer("light", image=image).result(30)["embedding"], light_embedding(picture(3))) > 0.999
    for model, inputs, words in (("add-sub", None, "does not take images"), ("light", {}, "either")):
        with pytest.raises(InferqError, match=words):
            q.infer(model, inputs, image=picture(3))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_boxes_are_in_the_upright_picture(q, tmp_path, listed, out, suffix):
    whole, box = Image.open(io.BytesIO(picture(7, (200, 100)))), (20, 10, 120, 60)
    files = [saved(whole, tmp_path / f"{orientation}{suffix}", orientation) for orientation in range(1, 9)]
    rows = [json.dumps({"file": str(path), "box": each}) for path in files for each in (None, box)]
    q.bulk(listed(rows, "x.jsonl"), out, ["light", "detector"], detect=0.5, box_column="box").wait(30)
    whole.crop(box).save(crop := io.BytesIO(), "PNG")
    expected = [light_embedding(picture(7, (200, 100))), light_embedding(crop.getvalue())] * 8
    assert min(map(cosine, inferq.load_run(out / "light")[0], expected, strict=True)) > 0.999
    vectors, table = inferq.load_run(out / "detector")
    assert (vectors.shape, table["detected_labels"].to_pylist()) == ((16, 0), [["green", "red"]] * 16)
    np.testing.assert_allclose(table["detected_scores"][0].as_py(), [0.99963, 0.71123], atol=1e-4)
    boxes = [[[0, 40, 100, 60], [140, 0, 200, 20]], [[20, 30, 70, 40], [90, 10, 120, 20]]]
    np.testing.assert_allclose(table["detected_boxes"].to_pylist(), boxes * 8, atol=1e-3)


def test_bad_boxes_fail_their_rows_and_a_moved_box_is_computed_again(q, origin, listed, out):
    cells = ["0 0 48 40", "(0.0, 0, 500, 500)", "1,2,3", "0.1 0.1 0.9 0.9", "50 0 10 10", "200 200 300 300"]
    for first, computed in (("5 5 20 20", 2), (cells[0], 1)):
        lines = [f"{n}\t{origin.url(1)}\t{cell}" for n, cell in enumerate([first, *cells[1:]])]
        progress = q.bulk(
            listed(["id\turl\tbox", *lines], "x.tsv"),
            out,
            "light",
            key="id",
            box_column="box",
            update=True,
            trust_urls=True,
        ).wait(30)
        assert (progress.embedded, progress.failed, counts_of(out)[2]) == (2, 4, computed)
    assert cosine(inferq.load_run(out)[0][1], light_embedding(picture(1))) > 0.999


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("light", {"top_k": 3}, "--top-k needs"),
        ("colours", {"detect": 0.5}, "--detect needs"),
        ("detector", {"detect": 90}, "from 0 to 1"),
        (["light", "light"], {}, "named twice"),
        ("light", {"trust_urls": True}, "go with --update"),
    ],
)
def test_refusals(q, origin, out, model, options, words):
    with pytest.raises(InferqError, match=words):
        q.bulk(origin.url(1), out, model, **options)


@pytest.mark.parametrize("where", ["local", "s3", "per image"])
def test_search_is_exact(q, origin, tmp_path, out, s3_out, where):
    shop, out = Shop(origin, tmp_path, 200), s3_out if where == "s3" else out
    q.bulk(shop.export(), out, "light", key="sku", per_image=where == "per image").wait(30)
    cosines = np.array([cosine(each, light_embedding(picture(300))) for each in inferq.load_run(out)[0]])
    for k in (7, 500):
        found = q.search(out, origin.url(300), k)
        np.testing.assert_allclose([each.cosine for each in found], np.sort(cosines)[::-1][:k], atol=2e-3)
        np.testing.assert_allclose(
            [each.cosine for each in found], cosines[[int(each.key) for each in found]], atol=2e-3
        )
    with pytest.raises(InferqError, match="To search by words"):
        q.search(out, "red socks")


def test_the_search_command_and_the_report_show_keys_and_titles(cli, q, shop, tmp_path, out):
    shop.titles["004"] = "<b>Hat</b> [red]"
    q.bulk(shop.export(), out, "light", key="sku").wait(30)
    (tmp_path / "query.png").write_bytes(picture(4))
    lines = cli("search", out, tmp_path / "query.png", "-k", 3).stdout.splitlines()
    assert (len(lines), lines[1].split()[:4]) == (4, ["1.000", "004", "<b>Hat</b>", "[red]"])
    assert json.loads(cli("search", out, tmp_path / "query.png", "--json").stdout)[0]["columns"]["sku"] == "004"
    assert "cannot be read" in cli("search", out, "missing.jpg", status=1).stderr
    cli("runs", "report", out, "--allow-fetch", "127.0.0.1")
    assert "<span>004</span><span>&lt;b&gt;Hat&lt;/b&gt; [red]</span>" in (out / "report.html").read_text()
    (out / "embeddings/part-000000.npy").unlink()
    assert "incomplete" in cli("search", out, tmp_path / "query.png", status=1).stderr


def test_search_by_words_takes_the_prompt_for_queries(q, text_models, listed, out):
    titles = [sentence(seed) for seed in range(50)]
    q.bulk(listed(["title", *titles], "x.csv"), out, "words", text_column="title", prompt="document").wait(30)
    cosines = [embedding("query: red cat") @ embedding(f"passage: {each}") for each in titles]
    assert [each.row for each in q.search(out, "red cat", 3)] == np.argsort(cosines)[::-1][:3].tolist()
