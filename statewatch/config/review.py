"""The settings of review by a model."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, model_validator

from statewatch.config.units import Seconds, is_http_url, parse_seconds
from statewatch.core import jsontext


def _typed(value: Any) -> Any:
    """The config's scalars arrive as text, and an endpoint wants numbers and booleans."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if isinstance(value, str):
        try:
            return jsontext.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            return value
    return value


class ReviewSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    url: SecretStr | None = None
    """An OpenAI-compatible endpoint. Review is off without one."""
    api_key: SecretStr | None = None
    """Its bearer token."""
    model: str | None = None
    """The model's name."""
    instructions: list[Path] = []
    """Files with the business rules that the agent was given."""
    threshold: float = Field(default=0.5, ge=0, le=1)
    """The `p_wrong` from which a run is suspect."""
    sample: float = Field(default=1.0, ge=0, le=1)
    """The share of runs that are reviewed unasked."""
    concurrency: int = Field(default=4, gt=0, le=100)
    """Requests at once, from one sidecar."""
    timeout_seconds: Seconds = 100
    """One request."""
    span_wait_seconds: Annotated[float, BeforeValidator(parse_seconds)] = 6  # SDKs take 5
    """How long a dialogue that comes as spans must be quiet before it is reviewed."""
    max_characters: int = Field(default=100_000, ge=5000)
    """A longer run is shortened to this."""
    options: Annotated[dict[str, Any], BeforeValidator(_typed)] = {}
    """More keys for each request. A null takes one out, such as `response_format`."""

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if bool(self.url) != bool(self.model):
            raise ValueError("give both `url` and `model`, or neither")
        url = self.url.get_secret_value() if self.url else None
        if url and not (is_http_url(url) and url.isprintable()):
            raise ValueError("`url` must be a URL that starts with http:// or https://")
        key = self.api_key.get_secret_value() if self.api_key else ""
        if not (key.isascii() and key.isprintable()):
            raise ValueError("the API key must be printable ASCII, since it travels in a header")
        return self
