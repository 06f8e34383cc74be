"""What the server takes on, and how it refuses the rest. No heavy library here."""

from dataclasses import dataclass
from typing import Any

MAX_CHARACTERS = 200_000
"""More text than this is refused before it is tokenised."""
MAX_VALUES = 50_000
"""Of a request's JSON, besides the commas of its text. Parsing more would hold up every other request."""
MAX_CHOICES = 32
MAX_LOGPROBS = 200_000
"""In one reply, over its choices, their tokens and each one's alternatives."""
MAX_UPLOADS = 256
BODIES_HELD = 16
"""All of the requests that are arriving, waiting or running may take as much as so many of the largest."""
SECONDS_TO_TRANSFER = 60
"""How long a client may take to send its request, or to take a piece of its answer."""


@dataclass(frozen=True)
class Limits:
    """The first three bind one request. `running` requests are answered at once, and `queue` more wait."""

    megabytes: float = 32
    megapixels: float = 40
    images: int = 32
    running: int = 16
    queue: int = 64


class Refusal(Exception):
    """An error for the client, with its HTTP status. `param` is the place in the request that is at fault."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
