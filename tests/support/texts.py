"""A BERT of one small block with random weights, and what it must answer, worked out with NumPy."""

import functools
import json
import math
import string

import numpy as np
from safetensors.numpy import save_file
from tokenizers.implementations import BertWordPieceTokenizer

WIDTH, MOST_TOKENS = 16, 40
PROMPTS = {"query": "query: ", "document": "passage: "}
WORDS = ["red", "blue", "wool", "socks", "cat", "dog", "query", "passage", "the", "a", "of", "猫", "犬"]
_PIECES = [*string.ascii_lowercase, *string.digits]
VOCABULARY = list(
    dict.fromkeys(
        [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            *WORDS,
            *":,.\"'=@/",
            *_PIECES,
            *(f"##{each}" for each in _PIECES),
        ]
    )
)
_LAYER = "encoder.layer.0"


@functools.cache
def _weights():
    random = np.random.default_rng(0)
    tables = {"word": len(VOCABULARY), "position": 64, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, WIDTH) for name, rows in tables.items()}
    norms = ["embeddings.LayerNorm", f"{_LAYER}.attention.output.LayerNorm", f"{_LAYER}.output.LayerNorm"]
    square = [f"attention.self.{each}" for each in ("query", "key", "value")]
    square += ["attention.output.dense", "intermediate.dense", "output.dense"]
    layers = dict.fromkeys(norms, (WIDTH,)) | {f"{_LAYER}.{name}": (WIDTH, WIDTH) for name in square}
    for name, shape in (layers | {"pooler.dense": (WIDTH, WIDTH), "classifier": (1, WIDTH)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {
        name: (random.normal(0, 0.3, shape) + name.endswith("Norm.weight")).astype(np.float32)
        for name, shape in shapes.items()
    }


def tiny_bert(folder, reranks=False, **files):
    """The folder as sentence-transformers would save it. `files` replace or add JSON files, or remove them if None."""
    config = {"model_type": "bert", "num_hidden_layers": 1, "num_attention_heads": 1}
    if reranks:
        config |= {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
        own = {"tokenizer_config.json": {"model_max_length": MOST_TOKENS}}
    else:
        modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
        own = {
            "modules.json": [
                {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules.items()
            ],
            "1_Pooling/config.json": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False},
            "sentence_bert_config.json": {"max_seq_length": MOST_TOKENS},
            "config_sentence_transformers.json": {"prompts": PROMPTS},
        }
    for name, content in ({"config.json": config} | own | files).items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps(content))
    tokenizer().save(str(folder / "tokenizer.json"))
    rooted = {
        f"bert.{name}" if reranks and "classifier" not in name else name: each for name, each in _weights().items()
    }
    save_file(rooted, folder / "model.safetensors")
    return folder


@functools.cache
def tokenizer():
    found = BertWordPieceTokenizer({word: index for index, word in enumerate(VOCABULARY)})
    found.enable_truncation(MOST_TOKENS)
    return found


def _linear(x, name):
    return x @ _weights()[f"{name}.weight"].T + _weights()[f"{name}.bias"]


def _norm(x, name):
    standard = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    return standard * _weights()[f"{name}.LayerNorm.weight"] + _weights()[f"{name}.LayerNorm.bias"]


def hidden_states(*texts):
    tokens = tokenizer().encode(*texts)
    rows = {"word": tokens.ids, "position": range(len(tokens.ids)), "token_type": tokens.type_ids}
    x = _norm(
        sum(_weights()[f"embeddings.{name}_embeddings.weight"][each] for name, each in rows.items()), "embeddings"
    )
    query, key, value = (_linear(x, f"{_LAYER}.attention.self.{each}") for each in ("query", "key", "value"))
    scores = np.exp(query @ key.T / math.sqrt(WIDTH))
    attended = _linear(scores / scores.sum(-1, keepdims=True) @ value, f"{_LAYER}.attention.output.dense")
    x = _norm(x + attended, f"{_LAYER}.attention.output")
    wide = _linear(x, f"{_LAYER}.intermediate.dense")
    gelu = wide / 2 * (1 + np.vectorize(math.erf)(wide / math.sqrt(2)))
    return _norm(x + _linear(gelu, f"{_LAYER}.output.dense"), f"{_LAYER}.output")


def embedding(text):
    mean = hidden_states(text).mean(0)
    return mean / np.linalg.norm(mean)


def score(query, document):
    logit = _linear(np.tanh(_linear(hidden_states(query, document)[0], "pooler.dense")), "classifier")[0]
    return 1 / (1 + math.exp(-logit))


def sentence(seed):
    """From one word to more than the model takes."""
    random = np.random.default_rng(seed)
    return " ".join(random.choice(WORDS, random.integers(1, 48)))


def assert_embeds(found, texts, prompt=""):
    np.testing.assert_allclose(found, np.reshape([embedding(prompt + each) for each in texts], (-1, WIDTH)), atol=1e-4)
