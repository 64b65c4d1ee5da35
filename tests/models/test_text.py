"""Reading text models' repositories, and turning texts into tokens."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from inferq.specs import TextInput
from inferq_models.formats import hf_text
from inferq_models.text.tokens import Tokeniser
from tests.models import kit
from tests.support import texts
from tests.support.texts import MOST_TOKENS, WIDTH, sentence, tiny_bert

TEXTS = st.lists(st.sampled_from(texts.WORDS) | st.text(max_size=4), max_size=60).map(" ".join)
SOME = [sentence(seed) for seed in range(6)]
POOLING = "1_Pooling/config.json"


def modules(*kinds):
    return [{"path": f"{index}_{kind}" if index else "", "type": f"x.{kind}"} for index, kind in enumerate(kinds)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tiny_bert(tmp_path_factory.mktemp("bert"))
    return hf_text.write_tokenizer(folder, folder / "written.json")


@given(TEXTS, TEXTS, st.sampled_from([MOST_TOKENS - 1, MOST_TOKENS]))
def test_texts_are_cut_as_the_library_cuts_them(tokenizer, query, document, most):
    library = type(texts.tokenizer()._tokenizer).from_file(str(tokenizer))
    library.enable_truncation(most)
    (alone,) = Tokeniser(tokenizer, TextInput(max_tokens=most)).texts([document])
    expected = library.encode(document)
    assert (alone.ids, alone.truncated) == (expected.ids, bool(expected.overflowing))
    (pair,) = Tokeniser(tokenizer, TextInput(max_tokens=most, reranks=True)).pairs(query, [document])
    expected = library.encode(query, document)
    assert (pair.ids, pair.second) == (expected.ids, expected.type_ids.index(1))


@pytest.mark.parametrize(
    ("files", "options", "pool"),
    [
        ({POOLING: {"pooling_mode_cls_token": True}}, {}, lambda states: states[0]),
        ({POOLING: {"pooling_mode": "max"}}, {}, lambda states: states.max(0)),
        ({POOLING: {"pooling_mode": "mean", "include_prompt": False}}, {}, lambda states: states[3:].mean(0)),
        ({}, {"pooling": "cls"}, lambda states: states[0]),
        ({"modules.json": None}, {"normalize": True}, lambda states: states.mean(0)),
    ],
)
def test_pooling(upload, tmp_path, files, options, pool):
    (prepared,) = upload(tiny_bert(tmp_path, **files), **options)
    expected = [pool(texts.hidden_states(f"query: {each}")) for each in SOME]
    found = kit.text_outputs(prepared, SOME, prompt="query: ")
    np.testing.assert_allclose(found, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-4)


def test_a_dense_layer(upload, tmp_path):
    files = {"modules.json": modules("Transformer", "Pooling", "Dense"), "2_Dense/config.json": {}}
    weight, bias = np.random.default_rng(0).random((5, WIDTH), np.float32) - 0.5, np.ones(5, np.float32)
    save_file(
        {"linear.weight": weight, "linear.bias": bias}, tiny_bert(tmp_path, **files) / "2_Dense/model.safetensors"
    )
    (prepared,) = upload(tmp_path)
    expected = [np.tanh(weight @ texts.hidden_states(each).mean(0) + bias) for each in SOME]
    np.testing.assert_allclose(kit.text_outputs(prepared, SOME), expected, atol=1e-4)
    assert prepared.spec.embedding_shape() == (5,)


def test_a_plain_vocabulary_serves_as_the_tokenizer(upload, tmp_path):
    (tiny_bert(tmp_path) / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join(texts.VOCABULARY))
    texts.assert_embeds(kit.text_outputs(*upload(tmp_path), ["RED Socks", *SOME]), ["red socks", *SOME])


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_reduced_precision(upload, tmp_path, precision):
    (prepared,) = upload(tiny_bert(tmp_path), precision=precision)
    assert prepared.spec.precision == precision
    assert all(kit.cosine(kit.text_outputs(prepared, [each]), texts.embedding(each)) > 0.99 for each in SOME)


@pytest.mark.parametrize("reranks", [False, True])
def test_the_fused_graph_gives_the_same(upload, tmp_path, reranks):
    (prepared,) = upload(tiny_bert(tmp_path / "source", reranks))
    tokeniser = Tokeniser(prepared.folder / "tokenizer.json", prepared.spec.text)
    tokens = tokeniser.pairs("cat", SOME) if reranks else tokeniser.texts(SOME)
    operators, lowest = kit.fused(prepared, tmp_path, tokeniser.feed(tokens, prepared.spec.inputs))
    assert operators["SkipLayerNormalization"] and lowest > 0.99999


def test_another_kind_of_model_works_by_its_onnx_file(upload, tmp_path):
    table = np.random.default_rng(0).random((len(texts.VOCABULARY), 4), np.float32)
    graph = "(int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,4] out) { out = Gather(table, input_ids) }"
    (tiny_bert(tmp_path, **{"config.json": {"model_type": "novel"}}) / "model.safetensors").unlink()
    (prepared,) = upload(kit.write(tmp_path, {"onnx/model.onnx": kit.model(graph, table=table)}))
    for found, text in zip(kit.text_outputs(prepared, SOME), SOME, strict=True):
        assert kit.cosine(found, table[texts.tokenizer().encode(text).ids].mean(0)) > 0.999999


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({POOLING: {"pooling_mode_lasttoken": True}}, "pooling_mode_lasttoken"),
        ({POOLING: None}, "1_Pooling"),
        ({"modules.json": modules("Transformer", "Pooling", "LayerNorm")}, "LayerNorm module"),
        ({"config_sentence_transformers.json": {"truncate_dim": 8}}, "truncate_dim"),
        ({"config_sentence_transformers.json": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({"tokenizer_config.json": {"padding_side": "left"}}, "on the left"),
        ({"config.json": {"model_type": "bert", "position_embedding_type": "alibi"}}, "alibi positions"),
        ({"config.json": {"model_type": "bert", "architectures": ["BertForQuestionAnswering"]}}, "QuestionAnswering"),
        ({"config.json": {"model_type": "qwen3"}}, "qwen3"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(refusal, tmp_path, files, words):
    assert words in refusal(tiny_bert(tmp_path, **files))
