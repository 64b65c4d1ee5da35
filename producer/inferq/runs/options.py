"""What a caller can say about a bulk run, besides its sources and its output."""

from inferq.specs import Frozen


class Options(Frozen):
    model: str | None = None
    column: str | None = None
    text_column: str | None = None
    prompt: str | None = None
    per_image: bool = False
    retry_failed: bool = False
    output: str | None = None
