"""Text jobs through a real stack."""

import uuid

import numpy as np
import pytest

from inferq import InferqError
from tests.support import texts
from tests.support.pictures import picture
from tests.support.stacks import bucket_keys
from tests.support.texts import MOST_TOKENS, WIDTH, assert_embeds, sentence

pytestmark = pytest.mark.usefixtures("text_models")


def fresh():
    return f"socks {uuid.uuid4().hex[:12]}"


def test_one_text_gives_a_vector_and_a_list_gives_rows(either):
    single = either.embed_text("red socks", "words").result(30)
    assert (single.shape, single.dtype) == ((WIDTH,), np.float32)
    assert_embeds(single[None], ["red socks"])
    for count in (0, 1, 300):
        many = [sentence(seed) for seed in range(count)]
        assert_embeds(either.embed_text(tuple(many), "words").result(30), many)


def test_a_vector_does_not_depend_on_what_it_is_batched_with(q):
    many = [sentence(seed) for seed in range(200)]
    jobs = [q.embed_text(each, "words", store=False) for each in many]
    assert_embeds([job.result(30) for job in jobs], many)


def test_odd_texts(q):
    odd = ["", " ", "\x00", "猫と犬", "مرحبا", "👩‍👩‍👧", "a\r\nb\tc", "[SEP] cat", "\ufeffRED", "e\u0301" * 5000]
    assert_embeds(q.embed_text(np.array(odd, object), "words").result(30), odd)


def test_the_status_counts_tokens_and_cut_texts_even_when_nothing_is_computed(q):
    many = ["cat " * (MOST_TOKENS - 2), "cat " * (MOST_TOKENS - 1), fresh()]
    first, again = (q.embed_text(many, "words").wait(30) for _ in range(2))
    expected = sum(len(texts.tokenizer().encode(each).ids) for each in many)
    assert [(each.tokens, each.truncated, each.reused) for each in (first, again)] == [
        (expected, 1, False),
        (expected, 1, True),
    ]
    assert not q.embed_text(many, "words", reuse=False).wait(30).reused


def test_a_text_and_a_list_of_it_are_stored_apart(q):
    text = fresh()
    assert [q.embed_text(each, "words").result(30).shape for each in (text, [text])] == [(WIDTH,), (1, WIDTH)]


def test_prompts(q):
    for prompt, literal in {"query": "query: ", "document": "passage: ", "the cat: ": "the cat: ", "": ""}.items():
        assert_embeds(q.embed_text(["dog"], "words", prompt=prompt).result(30), ["dog"], literal)
    with pytest.raises(InferqError, match="no prompt named 'querry'; it has 'query', 'document'"):
        q.embed_text("dog", "words", prompt="querry")


def test_keys_and_unstored_results(q, stack):
    key = uuid.uuid4().hex
    for text in ("cat", "dog"):
        q.embed_text(text, "words", key=key).result(30)
    assert_embeds(q.embeddings.get("words", key)[None], ["dog"])
    assert q.embeddings.delete("words", key)
    before = bucket_keys(stack, "embeddings/words/")
    assert q.embed_text(fresh(), "words", store=False).wait(30).uri is None
    large = [f"{index}" for index in range(5000)]
    assert_embeds(q.embed_text(large, "words", store=False).result(60)[::500], large[::500])
    assert bucket_keys(stack, "embeddings/words/") == before


def test_an_idempotency_key_names_one_request(q):
    key = uuid.uuid4().hex
    assert len({q.embed_text("cat", "words", idempotency_key=key).id for _ in range(2)}) == 1
    with pytest.raises(InferqError) as caught:
        q.embed_text("dog", "words", idempotency_key=key)
    assert caught.value.code == "conflict"


def test_reranking(either):
    documents = ["", *(sentence(seed) for seed in range(60))]
    for query in ("blue cat", "dog " * 100):
        job = either.rerank(query, documents, "judge")
        np.testing.assert_allclose(job.result(30), [texts.score(query, each) for each in documents], atol=1e-4)
    assert job.status().truncated == len(documents)
    assert either.rerank("cat", [], "judge").result(30).shape == (0,)


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        (lambda q: q.embed_text(["cat", "a\ud83d"], "words"), "bad_input", "Text 1 has the lone surrogate"),
        (lambda q: q.embed_text(["cat", None], "words"), "bad_input", "Text 1 is not a str; given: NoneType"),
        (lambda q: q.embed_text(b"cat", "words"), "bad_input", "given: bytes"),
        (lambda q: q.embed_text("é" * 500_001, "words"), "too_large", "over the limit of 1"),
        (lambda q: q.embed_text(["a" * 900_000] * 9, "words"), "too_large", "One job takes up to"),
        (lambda q: q.embed_text(iter(lambda: "endless", ""), "words"), "too_large", "10,000 texts"),
        (lambda q: q.embed_text("cat", "words", key="k", store=False), "bad_input", "store=False"),
        (lambda q: q.embed_text("cat", "light"), "bad_input", "does not take text"),
        (lambda q: q.embed_text("cat", "judge"), "bad_input", "is a cross-encoder"),
        (lambda q: q.embed(picture(0), "words"), "bad_input", "does not take images. Give it text"),
        (lambda q: q.rerank("cat", ["dog"], "words"), "bad_input", "Call it with embed_text"),
        (lambda q: q.rerank("cat", "dog", "judge"), "bad_input", "The documents are a list of str"),
        (lambda q: q.rerank("\udc80", ["dog"], "judge"), "bad_input", "The query has the lone surrogate"),
    ],
)
def test_refusals(q, call, code, words):
    with pytest.raises(InferqError) as caught:
        call(q)
    assert (caught.value.code, words in caught.value.message) == (code, True), caught.value


def test_a_downloaded_model_is_the_same_model(q, tmp_path):
    for name in ("words", "judge"):
        copy = q.models.upload(f"{name}-copy", q.models.download(name, tmp_path)).result(60)
        assert q.models.get(copy.ref).fingerprint == q.models.get(name).fingerprint
    assert_embeds(q.embed_text(["cat"], "words-copy", prompt="query").result(30), ["cat"], "query: ")
    assert q.rerank("cat", ["dog"], "judge-copy").result(30) == pytest.approx([texts.score("cat", "dog")], abs=1e-4)
    for name in ("words-copy", "judge-copy"):
        q.models.remove(name)
