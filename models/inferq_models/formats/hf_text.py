"""Reads what a Hugging Face repository says about text: its tokenizer, and the modules of sentence-transformers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.implementations import BertWordPieceTokenizer

from inferq.specs import TextInput
from inferq_models.formats.declared import Dense, Head
from inferq_models.formats.files import HUB_CONFIG, inside, read_json, read_text, refuse
from inferq_models.formats.hf_files import MODULES, VOCABULARY, is_classifier
from inferq_models.text.tokens import TOKENIZER

_POOLINGS = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean", "pooling_mode_max_tokens": "max"}
_ACTIVATIONS = {"Identity": None, "Tanh": "Tanh", "ReLU": "Relu", "Sigmoid": "Sigmoid"}
_POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet")
_BERT_OPTIONS = {"do_lower_case": "lowercase", "tokenize_chinese_chars": "handle_chinese_chars"}
_LONGEST = 32_768


def has_tokenizer(source: Path) -> bool:
    return (source / TOKENIZER).is_file() or (source / VOCABULARY).is_file()


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def write_tokenizer(source: Path, target: Path) -> Path:
    """Writes the tokenizer as the model's own code would set it up, but with no padding and no cutting."""
    options = _optional(source / "tokenizer_config.json")
    if "left" in (options.get("truncation_side"), options.get("padding_side")):
        raise refuse("tokenizer_config.json cuts or pads on the left, which inferq does not support.")
    try:
        own = source / TOKENIZER
        tokenizer = (
            Tokenizer.from_str(read_text(own)) if own.is_file() else BertWordPieceTokenizer(str(source / VOCABULARY))
        )
        fields = json.loads(tokenizer.to_str()) | {"padding": None, "truncation": None}
    except Exception as error:  # The library raises no narrower type.
        raise refuse(f"The tokenizer does not load ({error}). Download {TOKENIZER} again.") from None

    normalizer = fields["normalizer"]
    first: list[dict[str, Any]] = []
    if normalizer and normalizer["type"] == "BertNormalizer":
        normalizer |= {name: options[key] for key, name in _BERT_OPTIONS.items() if key in options}
    kind = options.get("tokenizer_class")
    if _optional(source / "sentence_bert_config.json").get("do_lower_case") or kind == "Siglip2Tokenizer":
        first.append({"type": "Lowercase"})
    if kind == "SiglipTokenizer":  # It drops all punctuation, while its tokenizer.json keeps these.
        first.append({"type": "Replace", "pattern": {"Regex": "[/<>]"}, "content": ""})
    if first:
        fields["normalizer"] = {"type": "Sequence", "normalizers": [*first, *filter(None, [normalizer])]}
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(json.dumps(fields), "utf-8")
    return target


def pad_id(source: Path, tokenizer: Path) -> int:
    token = _optional(source / "tokenizer_config.json").get("pad_token")
    found = token and Tokenizer.from_file(str(tokenizer)).token_to_id(
        token["content"] if isinstance(token, dict) else token
    )
    if found is None:
        raise refuse("tokenizer_config.json names no pad_token, which this model needs. Download it again.")
    return int(found)


def text_input(source: Path, settings: Mapping[str, Any]) -> TextInput:
    """`settings` is the content of config.json."""
    own = _optional(source / "config_sentence_transformers.json")
    if own.get("truncate_dim") or own.get("model_type") not in (None, "SentenceTransformer", "CrossEncoder"):
        what = "truncate_dim" if own.get("truncate_dim") else f"the model_type {own['model_type']}"
        raise refuse(f"config_sentence_transformers.json sets {what}, which inferq does not support.")
    positions = settings.get("max_position_embeddings") or _LONGEST
    if settings.get("model_type") in _POSITIONS_AFTER_PADDING:
        positions -= settings.get("pad_token_id", 1) + 1
    limit = _optional(source / "sentence_bert_config.json").get("max_seq_length")
    limit = limit or _optional(source / "tokenizer_config.json").get("model_max_length") or _LONGEST
    prompts = {name: text or "" for name, text in (own.get("prompts") or {}).items()}
    default = prompts.get(own.get("default_prompt_name") or "", "")
    found = TextInput(max_tokens=int(min(limit, positions, _LONGEST)), prompts=prompts, default_prompt=default)
    if not reranks(source, settings):
        return found
    named = own.get("activation_fn") or (settings.get("sentence_transformers") or {}).get("activation_fn")
    named = named or settings.get("sbert_ce_default_activation_function")
    activation = (
        named.rpartition(".")[2] if named else "Sigmoid" if len(settings.get("id2label") or "01") == 1 else "Identity"
    )
    if activation not in ("Sigmoid", "Identity"):
        raise refuse(f"The cross-encoder ends in {activation}, which inferq does not support.")
    return found.but(reranks=True, output="logits", sigmoid=activation == "Sigmoid")


def reranks(source: Path, settings: Mapping[str, Any]) -> bool:
    return is_classifier(settings) and not _modules(source)[1:]


def _modules(source: Path) -> list[tuple[str, Path]]:
    """Each one's class and folder."""
    if not (source / MODULES).is_file():
        return []
    try:
        listed = json.loads(read_text(source / MODULES))
        return [(each["type"].rpartition(".")[2], source / inside(each["path"] or "0", MODULES)) for each in listed]
    except ValueError, TypeError, KeyError, AttributeError:
        raise refuse(f"{MODULES} is not a list of modules. Download it again.") from None


def head(source: Path) -> Head | None:
    """What follows the transformer. None if the repository does not say."""
    if not (modules := _modules(source)[1:]):
        return None
    kinds = [kind for kind, _ in modules]
    normalize = kinds[-1] == "Normalize"
    for position, kind in enumerate(kinds[: len(kinds) - normalize] or kinds):
        if kind != ("Dense" if position else "Pooling"):
            raise refuse(f"{MODULES} has a {kind} module where inferq runs only Pooling, then Dense and Normalize.")
    options = _config(modules[0][1])
    modes = [_POOLINGS.get(key, key) for key, value in options.items() if key.startswith("pooling_mode_") and value]
    modes = np.ravel(options.get("pooling_mode") or modes or "mean").tolist()
    if modes[1:] or modes[0] not in _POOLINGS.values():
        raise refuse(f"The model pools by {' and '.join(modes)}, and inferq by one of cls, mean and max.")
    dense = tuple(_dense(folder) for kind, folder in modules if kind == "Dense")
    return Head(modes[0], options.get("include_prompt", True), dense, normalize)


def _config(folder: Path) -> dict[str, Any]:
    if not (folder / HUB_CONFIG).is_file():
        raise refuse(f"{MODULES} names the folder {folder.name}, which has no {HUB_CONFIG}. Download it too.")
    return read_json(folder / HUB_CONFIG)


def _dense(folder: Path) -> Dense:
    options = _config(folder)
    activation = str(options.get("activation_function", "Tanh")).rpartition(".")[2]
    if activation not in _ACTIVATIONS or options.get("use_residual"):
        what = "use_residual" if options.get("use_residual") else activation
        raise refuse(f"{folder.name} has {what}, which inferq does not support.")
    try:
        weights = {name: np.asarray(each, np.float32) for name, each in load_file(folder / "model.safetensors").items()}
        weight = weights["linear.weight"].T
    except Exception:
        raise refuse(f"{folder.name} has no whole model.safetensors. Save the model as safetensors.") from None
    return Dense(weight, weights.get("linear.bias", np.zeros(weight.shape[1], np.float32)), _ACTIVATIONS[activation])
