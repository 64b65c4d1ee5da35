"""Checks callers' texts, and makes the jobs that embed or rerank them."""

from collections.abc import AsyncIterator, Iterable

from inferq import messages
from inferq.deployment import Deployment
from inferq.display import printable, size
from inferq.errors import InferqError
from inferq.jobstore.submitter import NewJob
from inferq.messages import TextRequest
from inferq.specs import ModelSpec
from inferq.submission.submit import find_route, request_digest, stored_key

MOST_TEXTS = 10_000
TEXT_BYTES = 1_000_000
JOB_BYTES = 8_000_000
_FEW_TEXTS = 8


def check(text: object, what: str) -> int:
    """Answers its length in UTF-8."""
    if not isinstance(text, str):
        raise InferqError("bad_input", f"{what} is not a str; given: {type(text).__name__}.")
    try:
        length = len(text) if len(text) > TEXT_BYTES or text.isascii() else len(text.encode())
    except UnicodeEncodeError as error:
        raise InferqError(
            "bad_input",
            f"{what} has the lone surrogate {printable(text[error.start])} at character {error.start:,}. "
            "Was it cut in the middle of an emoji, or read in the wrong encoding?",
        ) from None
    if length > TEXT_BYTES:
        raise InferqError("too_large", f"{what} is over the limit of {size(TEXT_BYTES)}. Split it into passages.")
    return length


def listed(texts: Iterable[str], noun: str) -> list[str]:
    if isinstance(texts, str | bytes | dict | set) or not isinstance(texts, Iterable):
        raise InferqError("bad_input", f"The {noun}s are a list of str; given: {type(texts).__name__}.")
    found, total = [], 0
    for index, text in enumerate(texts):
        total += check(text, f"{noun.title()} {index:,}")
        if index == MOST_TEXTS or total > JOB_BYTES:
            limits = f"{MOST_TEXTS:,} {noun}s and {size(JOB_BYTES)}"
            raise InferqError("too_large", f"One job takes up to {limits}. Make several, or a bulk run.")
        found.append(str(text))
    return found


def prompt_for(half: ModelSpec, prompt: str | None) -> str:
    """What goes before each text. `prompt` is the name of one of the model's own, or the text itself."""
    assert half.text
    if prompt is None or prompt in half.text.prompts:
        return half.text.default_prompt if prompt is None else half.text.prompts[prompt]
    if prompt.isascii() and prompt.replace("-", "_").isidentifier():  # A mistaken name would run into the text.
        names = ", ".join(map(repr, half.text.prompts)) or "none"
        raise InferqError(
            "bad_input",
            f"{half.ref} has no prompt named {printable(prompt, 80)!r}; it has {names}. "
            f"To put that word before each text, end it as the model expects, as in {printable(prompt, 80) + ': '!r}.",
        )
    return prompt


def embedding(text: str | Iterable[str], prompt: str | None, key: str | None, reuse: bool, store: bool) -> TextRequest:
    single = isinstance(text, str)
    texts = listed([text] if isinstance(text, str) else text, "text")
    if prompt is not None and check(prompt, "The prompt") * len(texts) > JOB_BYTES:
        raise InferqError("too_large", f"The prompt, once for each text, is over the limit of {size(JOB_BYTES)}.")
    if key is not None and not texts:
        raise InferqError("bad_input", "There are no texts, so there is nothing to store under the key.")
    return TextRequest(texts, single, None, prompt, stored_key(key, store), 0, reuse, store)


def reranking(query: str, documents: Iterable[str]) -> TextRequest:
    check(query, "The query")
    return TextRequest(listed(documents, "document"), query=str(query), store=False)


async def jobs(
    deployment: Deployment, ref: str, request: TextRequest, idempotency_key: str | None, cached_spec: ModelSpec | None
) -> AsyncIterator[list[NewJob]]:
    """The one job, in the form that `submit` takes."""
    reranks = request.query is not None
    spec, route = await find_route(deployment, "rerank" if reranks else "text", ref, cached_spec)
    if spec:
        prompt_for(half := spec.text_half(reranks=reranks), request.prompt)
        # Jobs share a message only if their routes are equal, so small ones all count alike.
        count = len(request.texts) if len(request.texts) > _FEW_TEXTS else 1
        route = route._replace(seconds=half.trial_seconds * count, tower=spec.tower is not None)
    digest = None if idempotency_key is None else request_digest(ref, request)
    if request.key:
        request = request._replace(stamp=await deployment.jobs.stamp())
    yield [NewJob(deployment.new_id(idempotency_key), route, messages.encode(request), None, digest, key=request.key)]
