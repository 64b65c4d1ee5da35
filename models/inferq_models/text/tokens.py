"""From texts to the tensors that a model takes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from inferq.specs import TensorSpec, TextInput
from inferq.tensors import DTYPES, Tensors

TOKENIZER = "tokenizer.json"
IDS, MASK, TYPES, POOLED = "input_ids", "attention_mask", "token_type_ids", "pooling_mask"
INPUTS = (IDS, MASK, TYPES, POOLED)
"""All that a text model may ask for. POOLED is the mask without the prompt, for those that pool only the text."""


class Tokens(NamedTuple):
    """One text, or a query with one document, whose tokens have type 1 from `second` on. A prompt ends at `own`."""

    ids: list[int]
    truncated: bool
    second: int | None = None
    own: int = 0


class Tokeniser:
    """It cuts texts and adds special tokens itself. The library would pair up all the pieces that it cuts off."""

    def __init__(self, path: Path, settings: TextInput) -> None:
        self._tokenizer, self._settings = Tokenizer.from_file(str(path)), settings
        probe = self._tokenizer.encode("a", "b" if settings.reranks else None)
        # The special tokens before, between and after the texts.
        self._special: list[list[int]] = [[] for _ in range(3)]
        seen = 0
        for token, is_special, sequence in zip(probe.ids, probe.special_tokens_mask, probe.sequence_ids, strict=True):
            if is_special:
                self._special[seen].append(token)
            else:
                seen = (sequence or 0) + 1
        self._has_types = any(probe.type_ids)
        self._room = settings.max_tokens - sum(map(len, self._special))

    def _plain(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]

    def texts(self, texts: Sequence[str], prompt: str = "") -> list[Tokens]:
        before, after, _ = self._special
        own = len(before) + len(self._plain([prompt])[0]) if prompt else 0
        return [
            Tokens([*before, *ids[: self._room], *after], len(ids) > self._room, own=own)
            for ids in self._plain([prompt + text for text in texts])
        ]

    def pairs(self, query: str, documents: Sequence[str]) -> list[Tokens]:
        """The longer of the two is cut first, as in transformers."""
        (before, between, after), room = self._special, self._room
        (asked,), found = self._plain([query]), []
        for ids in self._plain(documents):
            half = (room + (len(asked) > len(ids))) // 2
            kept = min(len(asked), max(half, room - len(ids)))
            first = [*before, *asked[:kept], *between]
            truncated = len(asked) + len(ids) > room
            found.append(
                Tokens([*first, *ids[: room - kept], *after], truncated, len(first) if self._has_types else None)
            )
        return found

    def feed(self, batch: Sequence[Tokens], inputs: Sequence[TensorSpec]) -> Tensors:
        """Padded to the longest text, unless the model takes one length only."""
        pad_id, most = self._settings.pad_id, self._settings.max_tokens
        shape = len(batch), max(len(each.ids) for each in batch) if pad_id is None else most
        arrays = {each.name: np.zeros(shape, DTYPES[each.datatype]) for each in inputs if each.name in INPUTS}
        arrays[IDS][:] = pad_id or 0
        for row, (ids, _, second, own) in enumerate(batch):
            arrays[IDS][row, : len(ids)] = ids
            for name, start in ((MASK, 0), (TYPES, second), (POOLED, own)):
                if name in arrays and start is not None:
                    arrays[name][row, start : len(ids)] = 1
        return arrays
