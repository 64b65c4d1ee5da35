"""Builds ONNX graphs straight from safetensors checkpoints, without PyTorch."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from inferq.specs import TextInput
from inferq.uploads import PREPROCESS_FILE
from inferq_models.builders import encoder, sam_decoder, sam_encoder, text_tower, vit
from inferq_models.builders.checkpoint import Checkpoint
from inferq_models.formats import hf_files, hf_processor, hf_text
from inferq_models.formats.declared import ENTRY, Candidate, Declared, Head, Parameters
from inferq_models.formats.files import HUB_CONFIG, refuse
from inferq_models.text.tokens import TOKENIZER


def build(
    name: str, source: Path, settings: Mapping[str, Any], preprocess: Mapping[str, Any] | None, scratch: Path
) -> list[Candidate]:
    """`settings` is the content of config.json, and `preprocess` that of the preprocessor config."""
    checkpoint, candidate = Checkpoint.open(source), Candidate(name, scratch / "built" / ENTRY, processor=preprocess)
    try:
        if settings["model_type"] in hf_files.ENCODERS:
            return [_encoder(replace(candidate, processor=None), checkpoint, source, settings)]
        if preprocess is None:
            raise refuse(f"The source of {name} has no {PREPROCESS_FILE}. Give one with --preprocess.")
        steps = hf_processor.parse(preprocess)
        if settings["model_type"] == "sam":
            return _segment_anything(candidate, checkpoint, settings, scratch / "decoder" / ENTRY)
        vit.build(checkpoint, settings, steps, candidate.graph)
        if text_tower.WORDS in checkpoint and hf_text.has_tokenizer(source):
            candidate = replace(
                candidate, tower=_tower(Candidate(name, scratch / "tower" / ENTRY), checkpoint, source, settings)
            )
    except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
        raise refuse(f"The weights of {name} do not fit its {HUB_CONFIG}: {error}. Download both again.") from None
    parameters = Parameters(precision="auto", embedding_output=vit.EMBEDDING)
    return [replace(candidate, declared=Declared(labels=hf_files.labels(settings), parameters=parameters))]


def _encoder(candidate: Candidate, checkpoint: Checkpoint, source: Path, settings: Mapping[str, Any]) -> Candidate:
    if not hf_text.has_tokenizer(source):
        raise refuse(f"The source of {candidate.name} has no {TOKENIZER}. Save its tokenizer beside it.")
    text = hf_text.text_input(source, settings)
    # sentence-transformers takes the mean for a model that does not say.
    head = None if text.reranks else hf_text.head(source) or Head("mean")
    encoder.build(checkpoint, settings, text, candidate.graph)
    # Scores are read for their values, which a cosine does not bound. So a cross-encoder is exact unless asked.
    parameters = Parameters(precision="fp32" if text.reranks else "auto", text=text)
    tokenizer = hf_text.write_tokenizer(source, candidate.graph.with_name(TOKENIZER))
    declared = Declared(labels=hf_files.labels(settings) if text.reranks else {}, parameters=parameters)
    return replace(candidate, declared=declared, tokenizer=tokenizer, head=head)


def _tower(candidate: Candidate, checkpoint: Checkpoint, source: Path, settings: Mapping[str, Any]) -> Candidate:
    tokenizer = hf_text.write_tokenizer(source, candidate.graph.with_name(TOKENIZER))
    pad_id = hf_text.pad_id(source, tokenizer) if settings["model_type"] == "siglip" else None
    text = TextInput(max_tokens=text_tower.build(checkpoint, settings, candidate.graph), pad_id=pad_id)
    return replace(
        candidate, declared=Declared(parameters=Parameters(precision="auto", text=text)), tokenizer=tokenizer
    )


def _segment_anything(
    candidate: Candidate, checkpoint: Checkpoint, settings: Mapping[str, Any], decoder: Path
) -> list[Candidate]:
    sam_encoder.build(checkpoint, settings.get("vision_config") or {}, candidate.graph)
    sam_decoder.build(checkpoint, settings.get("mask_decoder_config") or {}, decoder)
    # The decoder stays exact: 16 bits cannot hold a click's coordinates.
    return [
        replace(candidate, declared=Declared(parameters=Parameters(precision="auto", keep_batch_axis=True))),
        Candidate(f"{candidate.name}-decoder", decoder, companion=True, samples=(sam_decoder.sample(checkpoint),)),
    ]
