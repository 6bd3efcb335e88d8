"""`StepOutput`, in the module that DistServe's scripts import it from."""

from dataclasses import dataclass, field

from distserve.request import Request, RequestId


@dataclass(frozen=True, kw_only=True)
class StepOutput:
    request: Request = field(repr=False)
    request_id: RequestId
    prompt: str = field(repr=False)
    new_token: str  # the text that became safe to show with this token; it may be empty
    new_token_id: int
    is_finished: bool
