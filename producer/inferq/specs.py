"""What a model version is: its tensors, its files and how images become its input."""

import re
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from inferq.display import printable
from inferq.errors import InferqError, TooNew
from inferq.settings import DEFAULT_POOL
from inferq.storage.layout import CONFIG

FORMAT = 1
DEFAULT_MODEL, DEFAULT_TEXT_MODEL, DEFAULT_RERANKER = "dinov2-small", "all-MiniLM-L6-v2", "ms-marco-MiniLM-L6-v2"
DEFAULT_SOURCES = {
    DEFAULT_MODEL: "hf:facebook/dinov2-small",
    DEFAULT_TEXT_MODEL: "hf:sentence-transformers/all-MiniLM-L6-v2",
    DEFAULT_RERANKER: "hf:cross-encoder/ms-marco-MiniLM-L6-v2",
}
"""The models that are added on first use, as version 1."""
TOWER = "text"
"""The folder of a model's text tower among its files, and the `output` under which that stores embeddings."""
BESIDE = "inferq.beside/"
"""Begins the stored name of a file that lies beside config.pbtxt, outside the version's folder."""

Precision = Literal["fp32", "fp16", "int8"]
PrecisionChoice = Literal["auto", Precision]
Pooling = Literal["cls", "mean", "none"]
Shape = tuple[int, ...]

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_REF = re.compile(rf"({_NAME.pattern})(?::([1-9][0-9]{{0,17}}))?")


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class TensorSpec(Frozen):
    """One input or output. `shape` is what callers see, batch axis included; -1 is any length."""

    name: str
    datatype: str
    shape: Shape | None
    reshape: Shape | None = None
    optional: bool = False
    labels: str | None = None
    layout: str | None = None
    """Triton's `format`, such as FORMAT_NCHW. It only informs clients."""


class Preprocess(Frozen):
    """How a picture becomes a tensor: resize, centre crop, `pixel * scale + offset`, then pad with zeros."""

    size: tuple[int, int] | None = None
    shortest_edge: int | None = None
    longest_edge: int | None = None
    resample: int = 2
    crop: tuple[int, int] | None = None
    scale: tuple[float, float, float] = (1, 1, 1)
    offset: tuple[float, float, float] = (0, 0, 0)
    pad: tuple[int, int] | None = None
    round_crop: bool = False
    """Whether the crop's offset is rounded to even, as in torchvision, and not down, as in transformers."""

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        """Height and width of the result, unless they depend on the picture."""
        return self.pad or self.crop or self.size


class ImageInput(Frozen):
    """The input that takes an image. With no `preprocess` it takes the bytes of the file."""

    name: str
    preprocess: Preprocess | None
    channels_last: bool = False


class TextInput(Frozen):
    """How texts become tokens, and which `output` has their embeddings or, for a cross-encoder, their scores.

    With a `pad_id`, every text is padded to `max_tokens`.
    """

    max_tokens: int
    output: str = "embedding"
    reranks: bool = False
    sigmoid: bool = False
    pad_id: int | None = None
    prompts: dict[str, str] = {}
    default_prompt: str = ""


class EmbeddingSpec(Frozen):
    """How an output becomes an embedding. `shapes` has one image's shape for each output, where it is fixed."""

    output: str | None = None
    pooling: Pooling = "none"
    normalize: bool = False
    keep_batch_axis: bool = False
    shapes: dict[str, Shape | None] = {}


class Step(Frozen):
    """One step of an ensemble. The maps go from the step's tensor names to the ensemble's."""

    model: str
    inputs: dict[str, str]
    outputs: dict[str, str]


class FileSpec(Frozen):
    sha256: str
    size: int


class Agreement(Frozen):
    """Cosines between a reduced-precision model and its fp32 source."""

    mean: float
    lowest: float
    samples: int


class ModelSpec(Frozen):
    """One immutable version of a model."""

    format: int = FORMAT
    name: str
    version: int
    platform: Literal["onnx", "python", "ensemble"] = "onnx"
    precision: Precision = "fp32"
    auto_precision: bool = False
    """Whether workers may run it at a lower precision, where that agrees with fp32."""
    fingerprint: str = ""
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    max_batch: int = 0
    queue_delay: float = 0
    pool: str = DEFAULT_POOL
    image: ImageInput | None = None
    text: TextInput | None = None
    tower: ModelSpec | None = None
    """The text half of a model for images and text."""
    embedding: EmbeddingSpec | None = None
    steps: tuple[Step, ...] = ()
    entry: str = "model.onnx"
    files: dict[str, FileSpec] = {}
    agreement: Agreement | None = None
    trial_seconds: float = 0
    created: float = 0
    job: str = ""

    @property
    def ref(self) -> str:
        return f"{self.name}:{self.version}"

    def path_of(self, file: str) -> str:
        """Where one of its `files` lies in a Triton model folder."""
        return file.removeprefix(BESIDE) if file == CONFIG or file.startswith(BESIDE) else f"{self.version}/{file}"

    @property
    def is_detector(self) -> bool:
        """Whether it has DETR's outputs."""
        return self.image is not None and {"logits", "pred_boxes"} <= {each.name for each in self.outputs}

    @property
    def classes_output(self) -> str | None:
        """The output in which an image classifier has a score for each class."""
        flat = [each for each in self.outputs if sum(length != 1 for length in (each.shape or ())[1:]) <= 1]
        names = [each.name for each in flat if each.labels] + [each.name for each in flat if each.name == "logits"]
        return names[0] if names and self.image and not self.is_detector else None

    def makers(self, output: str) -> list[tuple[str, str]]:
        """The model and the output of the step that gives an ensemble's output."""
        return [(step.model, name) for step in self.steps for name, tensor in step.outputs.items() if tensor == output]

    def text_half(self, *, reranks: bool = False) -> ModelSpec:
        """The part that takes text. Raises unless it does that task."""
        half = self.tower.but(name=self.name, version=self.version) if self.tower else self
        if half.text is None:
            remedy = "Add it from a repository that has its tokenizer, with --pooling if that names none."
            raise InferqError("bad_input", f"{self.ref} does not take text. {remedy}")
        if half.text.reranks != reranks:
            does, call = ("embeds text", "embed_text") if reranks else ("is a cross-encoder", "rerank")
            raise InferqError("bad_input", f"{self.ref} {does}. Call it with {call}, or choose another model.")
        return half

    def check_takes_images(self) -> None:
        if self.image is None:
            remedy = "Give it text." if self.text else "Give it tensors with infer, or add it again with --preprocess."
            raise InferqError("bad_input", f"{self.ref} does not take images. {remedy}")

    def image_output(self, wanted: str | None) -> str:
        """The output that an image's embedding is read from."""
        self.check_takes_images()
        if self.tower and wanted == TOWER:
            raise InferqError("bad_input", f"The output {TOWER} of {self.ref} is for text, not for images.")
        return self.embedding_output(wanted)

    def embedding_output(self, wanted: str | None) -> str:
        """The output that stored embeddings come from."""
        if self.tower and wanted == TOWER:
            return TOWER
        if self.embedding is None:
            raise InferqError("bad_input", f"{self.ref} has no embeddings: it takes neither images nor text to embed.")
        chosen = wanted or self.embedding.output
        if chosen is None or chosen not in self.embedding.shapes:
            problem = f"has no output {chosen!r}" if chosen else "has several outputs that could be the embedding"
            raise InferqError(
                "bad_input",
                f"{self.ref} {problem}. Choose one of {', '.join(self.embedding.shapes)}, "
                "with output= or --embedding-output.",
            )
        return chosen

    def other_output(self, wanted: str | None) -> str | None:
        """The output that an embed job reads, or None if that is the version's own choice."""
        chosen = self.embedding_output(wanted)
        return None if self.embedding and chosen == self.embedding.output else chosen

    def embedding_shape(self, output: str | None = None) -> Shape | None:
        chosen = self.embedding_output(output)
        if self.tower and chosen == TOWER:
            return self.tower.embedding_shape()
        return self.embedding.shapes[chosen] if self.embedding else None


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InferqError(
            "bad_input",
            f"{printable(name, 140)!r} cannot name a model. Use up to 128 letters, digits, '_', '.' and '-'.",
        )
    return name


def split_ref(ref: str) -> tuple[str, int | None]:
    """Splits `NAME` or `NAME:VERSION`."""
    found = _REF.fullmatch(ref)
    if not found:
        raise InferqError("unknown_model", f"{printable(ref, 140)!r} is not a model's NAME or NAME:VERSION.")
    return found[1], int(found[2]) if found[2] else None


def check_format(number: object, what: str, newest: int) -> None:
    """Every format up to `newest` is read."""
    if type(number) is not int or number < 1:
        raise InferqError("bad_input", f"{what} has no valid format number, so it is damaged or is not inferq's.")
    if number > newest:
        raise TooNew(f"{what} has format {number}, and this inferq reads up to format {newest}. Upgrade inferq.")
