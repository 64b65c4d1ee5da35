"""What a model version is: its tensors, its files and how images become its input."""

import re
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from inferq.display import printable
from inferq.errors import InferqError, TooNew
from inferq.settings import DEFAULT_POOL
from inferq.storage.layout import CONFIG

FORMAT = 1
DEFAULT_MODEL = "dinov2-small"
DEFAULT_MODEL_SOURCE = "hf:facebook/dinov2-small"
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

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        """Height and width of the result, unless they depend on the picture."""
        return self.pad or self.crop or self.size


class ImageInput(Frozen):
    """The input that takes an image. With no `preprocess` it takes the bytes of the file."""

    name: str
    preprocess: Preprocess | None
    channels_last: bool = False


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

    def embedding_output(self, wanted: str | None) -> str:
        """The output that an embed job reads."""
        if self.embedding is None:
            raise InferqError(
                "bad_input", f"{self.ref} does not take images. Call it with infer, or add it again with --preprocess."
            )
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
