"""Published text models, through a real stack, against what their own code computes."""

import json
import os

import numpy as np
import pytest

from inferq import InferqError
from tests.models.kit import cosine

pytestmark = pytest.mark.slow


@pytest.fixture
def texts(shared):
    return json.loads((shared / "reference/text/texts.json").read_text())


@pytest.fixture
def add(q):
    added = []

    def run(repository, **options):
        try:
            added.append(
                q.models.upload(f"published-{os.urandom(4).hex()}", f"hf:{repository}", **options).result(280).ref
            )
        except InferqError as error:
            if error.code == "fetch_failed":
                pytest.skip(f"needs the Hugging Face hub: {error}")
            raise
        return added[-1]

    yield run
    for ref in added:
        q.models.remove(ref)


def lowest(found, expected, what):
    cosines = list(map(cosine, found, expected, strict=True))
    print(f"{what}: mean {np.mean(cosines):.5f}, lowest {min(cosines):.5f}")
    assert len(found) == len(expected)
    return min(cosines)


@pytest.mark.parametrize(
    ("repository", "options"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", {"precision": "fp32"}),
        ("sentence-transformers/all-mpnet-base-v2", {}),
        ("intfloat/e5-small-v2", {}),
    ],
)
def test_embeddings(q, add, shared, texts, repository, options):
    model, expected = add(repository, **options), np.load(shared / f"reference/text/{repository.split('/')[1]}.npy")
    together = q.embed_text(texts, model, store=False)
    assert lowest(together.result(120), expected, f"{repository} in {together.wait().precision}") >= 0.999
    assert np.allclose(np.linalg.norm(together.result(), axis=1), 1, atol=1e-2)
    alone = [q.embed_text(text, model, store=False).result(60) for text in texts]
    assert lowest(alone, together.result(), "alone") >= (0.999999 if options else 0.9995)


def test_the_default_model_is_added_on_first_use(q, shared, texts):
    job = q.embed_text(texts)
    if (error := job.wait(200).error) and error.code == "fetch_failed":
        pytest.skip(f"needs the Hugging Face hub: {error}")
    expected = np.load(shared / "reference/text/all-MiniLM-L6-v2.npy")
    assert lowest(job.result(), expected, f"the default in {job.status().precision}") >= 0.999
    assert (job.status().model, job.status().truncated) == ("all-MiniLM-L6-v2:1", 1)


def test_a_repository_with_only_an_onnx_file(q, add, shared, texts):
    model = add("Xenova/all-MiniLM-L6-v2", pooling="mean")
    # It lacks the file in which sentence-transformers cuts texts at 256 tokens, so the longest is left out.
    found = q.embed_text(texts[:-1], model).result(60)
    assert lowest(found, np.load(shared / "reference/text/all-MiniLM-L6-v2.npy")[:-1], "ONNX") >= 0.99999


def test_reranking(q, add, shared, texts):
    scores = q.rerank(texts[0], texts, add("cross-encoder/ms-marco-MiniLM-L6-v2")).result(60)
    assert np.abs(scores - np.load(shared / "reference/text/ms-marco-MiniLM-L6-v2.npy")).max() < 1e-3


def test_both_halves_of_siglip(q, add, shared, texts):
    model, name = add("google/siglip-base-patch16-224"), "reference/text/siglip-base-patch16-224"
    job = q.embed_text(texts, model)
    assert lowest(job.result(200), np.load(shared / f"{name}-text.npy"), f"text in {job.wait().precision}") >= 0.999
    photos = [shared / "photos" / each for each in (shared / "reference/photos.txt").read_text().splitlines()[:16]]
    jobs = q.embed_many(photos, model)
    found = [each.result(200) for each in jobs]
    assert lowest(found, np.load(shared / f"{name}-image.npy"), f"images in {jobs[0].status().precision}") >= 0.999
