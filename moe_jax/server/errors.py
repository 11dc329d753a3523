"""The errors with which the server refuses a request, in OpenAI's shape and in Anthropic's."""

import json

from starlette.responses import Response

from moe_jax.errors import printable
from moe_jax.text.schemas import JsonObject

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """An error with its HTTP status. `param` is the request's field that is at fault."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param and printable(param[:200]), code

    def openai_body(self) -> JsonObject:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> JsonObject:
        """This shape has no place for the field, so the message starts with it."""
        other = "api_error" if self.status >= 500 else "invalid_request_error"
        kind = "not_found_error" if self.status == 404 else _TYPES.get(self.status, other)
        message = f"{self.param}: {self}" if self.param and not str(self).startswith(self.param) else str(self)
        return {"type": "error", "error": {"type": kind, "message": message}}

    def response(self, path: str) -> Response:
        """Answer in the shape of the protocol that `path` belongs to."""
        body = self.anthropic_body() if f"{path}/".startswith("/v1/messages/") else self.openai_body()
        return json_response(body, self.status, _HEADERS.get(self.status))


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")
