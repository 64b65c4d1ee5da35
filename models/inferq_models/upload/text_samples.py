"""Texts for a trial run, as tokens: the lines of the user's .txt files, or sentences of inferq's own."""

from dataclasses import replace
from pathlib import Path

from inferq_models.formats import onnxfile, signature
from inferq_models.formats.declared import Candidate
from inferq_models.formats.files import list_files, read_text, refuse
from inferq_models.samples import MOST
from inferq_models.text.tokens import IDS, INPUTS, MASK, Tokeniser

_SENTENCES = (
    "The ferry to the islands leaves twice a day in summer, and takes about forty minutes when the sea is calm. "
    "Bicycles travel free, but dogs need a ticket.",
    "blue wool socks",
    "Why does bread go stale faster in the fridge than on the counter?",
    "Invoice 2291: 14 hinges, brass, 40 mm, at 3.20 each; payment due in 30 days.",
    "ok",
    "La bibliothèque ferme à dix-huit heures. Die Brücke wird im Herbst repariert. 明日は雨が降るでしょう。",
    "a photo of a horse in a field",
    "def area(radius): return 3.14159 * radius ** 2",
    "Tides follow the moon more than the sun, since what raises them is the difference in pull across the earth, "
    "and that falls with the cube of the distance. Twice a month the two line up, and the range is at its widest. "
    "In a narrow bay the water may then rise by the height of a house.",
    "THE PRINTER ON THE 3RD FLOOR IS JAMMED AGAIN!!!",
    "cheap flights",
    "She said that the committee would publish its findings once the last witness had been heard.",
)


def with_samples(candidate: Candidate, folder: Path | None) -> Candidate:
    """All but the first sample have two texts where they may, so that a check on them covers padding.

    A graph that has neither an embedding nor scores for each text is left to take tensors.
    """
    settings, declared = candidate.declared.parameters.text, candidate.declared
    if settings is None or candidate.tokenizer is None:
        return candidate
    inputs, outputs = signature.read(onnxfile.outline(candidate.graph), declared)
    if not any(each.name == settings.output and len(each.shape or ()) == 2 for each in outputs):
        return replace(candidate, declared=declared.but(parameters=declared.parameters.but(text=None)))
    names = [each.name for each in inputs if not each.optional]
    if IDS not in names or not {*names} <= {*INPUTS}:
        raise refuse(
            f"{candidate.name} needs the inputs {', '.join(names)}. For text, inferq gives {', '.join(INPUTS[:3])}."
        )
    files = [folder / name for name in list_files(folder) if name.lower().endswith(".txt")] if folder else []
    lines = [line for path in files for line in read_text(path).splitlines() if line.strip()]
    texts = lines[:: -(-len(lines) // MOST) or 1] or _SENTENCES

    tokeniser = Tokeniser(candidate.tokenizer, settings)
    tokens = tokeniser.pairs(texts[-1], texts) if settings.reranks else tokeniser.texts(texts, settings.default_prompt)
    batches = declared.max_batch not in (0, 1) and all(each.shape and each.shape[0] == -1 for each in inputs)
    rows = 2 if batches and (MASK in names or settings.pad_id is not None) else 1
    groups = [tokens[:1], *(tokens[start : start + rows] for start in range(1, len(tokens), rows))]
    return replace(candidate, samples=tuple(tokeniser.feed(group, inputs) for group in groups))
