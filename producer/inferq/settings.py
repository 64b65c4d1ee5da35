"""Every setting, read once from the environment and passed down."""

import difflib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from inferq.errors import InferqError
from inferq.host.home import services_notice
from inferq.policy import Policy

DEFAULT_POOL = "default"
PRIVATE_POOL = "command-"
"""Begins the name of a pool that belongs to one command."""
POOL_PATTERN = APP_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$"


def _split(value: object) -> object:
    return tuple(filter(None, map(str.strip, value.split(",")))) if isinstance(value, str) else value


Words = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]


def _parsed(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def _host(rule: str) -> str:
    if rule.startswith(("s3:", "file:")):
        raise ValueError(f"{rule!r} is not a host")
    try:
        Policy([rule])
    except InferqError:
        raise ValueError("a host is written as in cdn.corp, *.corp, https://cdn.corp or 10.0.0.5:8080") from None
    return rule


def _distinct_tokens(pairs: tuple[str, ...]) -> tuple[str, ...]:
    names, secrets = ({each.split(":", 1)[at] for each in pairs} for at in (0, 1))
    if not len(pairs) == len(names) == len(secrets):
        raise ValueError("each app needs a name and a secret of its own")
    return pairs


AppToken = Annotated[str, Field(pattern=APP_PATTERN.removesuffix("$") + r":[!-~]+$")]
Host = Annotated[str, AfterValidator(_host)]
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")]
HeaderValue = Annotated[str, Field(pattern=r"^[ -~]*$")]
S3Prefix = Annotated[str, Field(pattern=r"^s3://[^/]")]


class SourceStore(BaseModel):
    """Another store than the deployment's. With neither a profile nor keys, requests are not signed."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    endpoint: str | None = Field(None, pattern=r"^https?://")
    region: str | None = None
    profile: str | None = None
    access_key_id: str | None = None
    secret_access_key: str | None = Field(None, repr=False)
    session_token: str | None = Field(None, repr=False)

    @property
    def is_public(self) -> bool:
        return not (self.profile or self.access_key_id)


def _aws(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names), repr=False)


class Settings(BaseSettings):
    """Each field is the variable `INFERQ_<FIELD>`, but for the `aws_` ones. docs/settings.md describes them."""

    model_config = SettingsConfigDict(env_prefix="INFERQ_", env_ignore_empty=True, frozen=True)

    home: Path = Field(default_factory=lambda: platformdirs.user_data_path("inferq"))
    redis_url: str | None = Field(None, repr=False, pattern=r"^(rediss?|sentinel)://")
    redis_master: str = "mymaster"
    sentinel_password: str | None = Field(None, repr=False)
    s3_endpoint: str | None = Field(None, pattern=r"^https?://")
    s3_public_endpoint: str | None = Field(None, pattern=r"^https?://")
    bucket: str = "inferq"
    aws_access_key_id: str | None = _aws("aws_access_key_id")
    aws_secret_access_key: str | None = _aws("aws_secret_access_key")
    aws_session_token: str | None = _aws("aws_session_token")
    aws_region: str | None = _aws("aws_region", "aws_default_region")
    pool: str | None = Field(None, pattern=POOL_PATTERN)

    app: str | None = Field(None, pattern=APP_PATTERN)
    fetch_allow: Words = ()
    fetch_proxy: str | None = Field(None, repr=False, pattern=r"^https?://")
    fetch_no_proxy: Annotated[tuple[Host, ...], NoDecode, BeforeValidator(_split)] = ()
    fetch_headers: Annotated[dict[Host, dict[HeaderName, HeaderValue]], NoDecode, BeforeValidator(_parsed)] = Field(
        {}, repr=False
    )
    fetch_skip_noai: bool = False
    user_agent: HeaderValue = "inferq"
    source_stores: Annotated[dict[S3Prefix, SourceStore], NoDecode, BeforeValidator(_parsed)] = {}
    output_allow: Words = ()
    allow_python_models: bool = False
    gpu_decode: bool = True
    token: str | None = Field(None, repr=False)
    app_tokens: Annotated[tuple[AppToken, ...], NoDecode, BeforeValidator(_split), AfterValidator(_distinct_tokens)] = (
        Field((), repr=False)
    )
    flower_password: str | None = Field(None, repr=False)
    callback_secret: str | None = Field(None, repr=False)
    cors_origins: Words = ()

    max_image_bytes: ByteSize = ByteSize(100_000_000)
    max_image_pixels: PositiveInt = 250_000_000
    max_request_bytes: ByteSize = ByteSize(1 << 30)
    max_json_bytes: ByteSize = Field(ByteSize(50_000_000), ge=100_000)
    max_model_bytes: ByteSize = ByteSize(32 << 30)
    max_queued_jobs: PositiveInt = 1_000_000
    max_redis_share: PositiveFloat = 0.8
    download_seconds: PositiveFloat = 60
    download_redirects: int = Field(10, ge=0)
    download_tries: PositiveInt = 3
    outage_seconds: float = Field(90, ge=0)
    callback_tries: PositiveInt = 10
    host_connections: PositiveInt = 128
    job_seconds: PositiveFloat = 600
    record_seconds: PositiveInt = 86_400
    lease_seconds: PositiveFloat = 10
    grace_seconds: float = Field(20, ge=0)
    model_memory_bytes: ByteSize | None = None
    gateway_memory_bytes: ByteSize | None = Field(None, ge=16_000_000)
    gateway_stall_seconds: PositiveFloat = 30
    local_redis_bytes: ByteSize | None = None
    log_format: Literal["text", "json"] = "text"

    @classmethod
    def load(cls, base: Self | None = None, /, **overrides: Any) -> Self:
        """`base`, or else what the environment says, with `overrides` checked and put on top."""
        if unknown := sorted(overrides.keys() - cls.model_fields.keys()):
            near = difflib.get_close_matches(unknown[0].lower().removeprefix("inferq_"), cls.model_fields, 1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise InferqError("bad_input", f"There is no setting {unknown[0]}.{hint}")
        if base and not overrides:
            return base
        try:
            return cls(**(dict(base) if base else {}) | overrides)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InferqError("bad_input", f"{_variable(str(problem['loc'][0]))} is wrong: {problem['msg']}.") from None

    @property
    def max_app_jobs(self) -> int:
        """The apps, and all other callers together, have equal shares."""
        return max(1, self.max_queued_jobs // (len(self.app_tokens) + 1))

    def joining(self, variables: Mapping[str, str]) -> Self:
        """These settings, aimed at the local stack that published `variables`."""
        fields = {name: variables[_variable(name)] for name in type(self).model_fields if _variable(name) in variables}
        return self.model_copy(update={"aws_session_token": None, "s3_public_endpoint": None, **fields})

    def located(self) -> Self:
        """These settings if they name a deployment, or else aimed at the stack that runs in `home`."""
        if self.redis_url:
            return self
        if variables := services_notice(self.home).read():
            return self.joining(variables)
        raise InferqError(
            "unavailable",
            f"No inferq stack runs in {self.home}. Start one with `inferq up`, or set INFERQ_REDIS_URL.",
        )

    def environment(self) -> dict[str, str]:
        """This process's environment, changed so that a child has these settings and no other app's Celery ones."""
        own = {_variable(name): value for name, value in self.model_dump().items()}
        kept = {name: value for name, value in os.environ.items() if name not in own and not name.startswith("CELERY_")}
        return kept | {name: _written(value) for name, value in own.items() if value is not None}


def _written(value: object) -> str:
    if isinstance(value, dict):
        return json.dumps(value)
    return ",".join(value) if isinstance(value, tuple | list) else str(value)


def _variable(field: str) -> str:
    return field.upper() if field.startswith("aws_") else f"INFERQ_{field.upper()}"
