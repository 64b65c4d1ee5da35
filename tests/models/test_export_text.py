"""The text graphs that inferq builds against transformers itself, and timm's models against timm."""

import json

import numpy as np
import pytest

from inferq_models.text.tokens import Tokeniser
from tests.models.kit import cosine, downloaded, embedder, encode, photo, text_outputs, write
from tests.support import texts

pytestmark = pytest.mark.export
SOME = ["", *(texts.sentence(seed) for seed in range(6))]
SIZES = {"vocab_size": len(texts.VOCABULARY), "max_position_embeddings": 50, "pad_token_id": 0}
BERT = {**SIZES, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
DISTILBERT = {**SIZES, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}
VISION = {**BERT, "image_size": 40, "patch_size": 8}
FAMILIES = {
    "Bert": BERT,
    "Roberta": BERT,
    "XLMRoberta": BERT,
    "DistilBert": DISTILBERT,
    "MPNet": BERT | {"pad_token_id": 1},
}


def saved(torch, model, folder):
    for parameter in model.parameters():
        parameter.add_(parameter.clone().normal_(std=0.1))
    model.eval().save_pretrained(folder)
    texts.tokenizer().save(str(folder / "tokenizer.json"))
    return write(folder, {"tokenizer_config.json": {"model_max_length": texts.MOST_TOKENS, "pad_token": "[PAD]"}})


@pytest.mark.parametrize("family", FAMILIES)
def test_encoders(upload, tmp_path, torch, transformers, family):
    kind = getattr(transformers, f"{family}Model")
    model = kind(kind.config_class(**FAMILIES[family]))
    (prepared,) = upload(saved(torch, model, tmp_path))
    expected = [model(torch.tensor([texts.tokenizer().encode(each).ids]))[0][0].mean(0) for each in SOME]
    np.testing.assert_allclose(text_outputs(prepared, SOME), torch.stack(expected), atol=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_cross_encoders(upload, tmp_path, torch, transformers, family):
    kind = getattr(transformers, f"{family}ForSequenceClassification")
    model = kind(kind.config_class(**FAMILIES[family], num_labels=3))
    (prepared,) = upload(saved(torch, model, tmp_path))

    def logits(document):
        tokens = texts.tokenizer().encode("red cat", document)
        types = (
            {"token_type_ids": torch.tensor([tokens.type_ids])}
            if "bert" in family.lower() and family != "DistilBert"
            else {}
        )
        return model(torch.tensor([tokens.ids]), **types).logits[0]

    np.testing.assert_allclose(
        text_outputs(prepared, SOME, query="red cat"), torch.stack(list(map(logits, SOME))), atol=2e-4
    )


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_both_halves_under_one_name(upload, tmp_path, torch, transformers, family):
    kind, length = getattr(transformers, f"{family}Model"), texts.MOST_TOKENS
    text = BERT | {"max_position_embeddings": length, "bos_token_id": 2, "eos_token_id": 3}
    model = kind(kind.config_class(text_config=text, vision_config=VISION))
    # As transformers 5 saves a processor.
    steps = {
        "image_processor": {
            "size": {"height": 40, "width": 40},
            "do_center_crop": False,
            "image_mean": 0,
            "image_std": 1,
        }
    }
    (prepared,) = upload(write(saved(torch, model, tmp_path), {"processor_config.json": steps}))

    def features(text):
        ids = texts.tokenizer().encode(text).ids
        return model.get_text_features(torch.tensor([ids + [0] * (length - len(ids))])).pooler_output[0]

    picture = photo().resize((40, 40))
    pixels = torch.tensor(np.asarray(picture) / 255).permute(2, 0, 1)[None].float()
    (again,) = upload(downloaded(prepared))
    assert again.spec.fingerprint == prepared.spec.fingerprint
    for each in (prepared, again):
        np.testing.assert_allclose(text_outputs(each, SOME), torch.stack(list(map(features, SOME))), atol=2e-4)
        np.testing.assert_allclose(
            embedder(each)(encode(picture)), model.get_image_features(pixels).pooler_output[0], atol=2e-4
        )


@pytest.mark.parametrize(
    "repository",
    [
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "sentence-transformers/all-distilroberta-v1",
        "google/siglip2-base-patch16-224",
    ],
)
def test_published_tokenizers(shared, from_hub, transformers, repository):
    (prepared,) = from_hub(repository)
    half, some = prepared.spec.text_half(), json.loads((shared / "reference/text/texts.json").read_text())
    tokeniser = Tokeniser(prepared.folder / ("text" if prepared.spec.tower else "") / "tokenizer.json", half.text)
    expected = transformers.AutoTokenizer.from_pretrained(repository)(
        some, truncation=True, max_length=half.text.max_tokens
    )
    assert [each.ids for each in tokeniser.texts(some)] == expected.input_ids


def test_timm_with_its_own_preprocessing(from_hub, torch):
    import timm

    (prepared,) = from_hub("timm/resnet18.a1_in1k")
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for size in ((400, 300), (237, 411)):
        picture = photo().resize(size)
        features = model.forward_features(transform(picture)[None])
        assert cosine(embedder(prepared)(encode(picture)), model.forward_head(features, pre_logits=True)) > 0.999
        assert cosine(embedder(prepared, "logits")(encode(picture)), model.forward_head(features)) > 0.999
