"""What a caller can say about a bulk run, besides its sources and its output."""

import os
from collections import Counter

from inferq.errors import InferqError
from inferq.specs import Frozen, split_ref
from inferq.submission import texts


class Options(Frozen):
    model: str | list[str] | None = None
    column: str | None = None
    encoding: str | None = None
    text_column: str | None = None
    prompt: str | None = None
    per_image: bool = False
    retry_failed: bool = False
    output: str | None = None
    key: str | None = None
    update: bool = False
    trust_urls: bool = False
    allow_shrink: bool = False
    top_k: int | None = None
    detect: float | None = None
    box_column: str | None = None

    @property
    def models(self) -> list[str | None]:
        return [*self.model] or [None] if isinstance(self.model, list) else [self.model or None]

    @property
    def subfolders(self) -> list[str]:
        """Where in the output each of several models has its run."""
        refs = [each or "" for each in self.models] if self.models[1:] else []
        names = Counter(split_ref(each)[0] for each in refs)
        chosen = [each.replace(":", "-") if names[name := split_ref(each)[0]] > 1 else name for each in refs]
        if len(set(chosen)) < len(chosen):
            raise InferqError("bad_input", f"A model is named twice among {', '.join(refs)}.")
        return chosen

    def check(self) -> None:
        for_images = self.column or self.per_image or self.top_k or self.detect is not None or self.box_column
        faults = {
            "A prompt is for texts. Name their column with --text-column.": (
                self.text_column is None and self.prompt is not None
            ),
            "--text-column does not go with --column, --per-image, --top-k, --detect or --box-column, which are for "
            "images.": self.text_column is not None and for_images,
            "--trust-urls and --allow-shrink go with --update.": (
                (self.trust_urls or self.allow_shrink) and not self.update
            ),
            "--top-k is a count of labels, from 1 to 1,000.": self.top_k is not None and not 1 <= self.top_k <= 1000,
            "--detect is the lowest score to keep, from 0 to 1.": self.detect is not None and not 0 <= self.detect <= 1,
        }
        for message in filter(faults.get, faults):
            raise InferqError("bad_input", message)
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except LookupError, ValueError:
            raise InferqError("bad_input", "--encoding takes a name such as cp1252, shift_jis or utf-16.") from None
        texts.check(self.prompt or "", "The prompt")


def places(out: str, subfolders: list[str] | tuple[str, ...]) -> list[str]:
    """Where each model's run lies."""
    return [f"{out}{name}/" if out.startswith("s3://") else f"{out}{os.sep}{name}" for name in subfolders] or [out]
