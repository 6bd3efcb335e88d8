"""Reading a JSON request body, within limits that are checked before anything is built from it."""

import asyncio
import json
from typing import Any

import msgspec
import numpy as np
from starlette.requests import ClientDisconnect, Request

from splitserve.errors import InvalidRequestError
from splitserve.server.http.errors import RefusalError

MAX_BODY_BYTES = 16 << 20
MAX_DEPTH = 64
MAX_CONTAINERS = 100_000
BODY_TIMEOUT_S = 120.0

_NOT_STRUCTURE = bytes(set(range(256)).difference(b'"[]{}'))
# 1 for an opening bracket, and -1 as a signed byte for a closing one.
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


async def read_json_object(request: Request) -> dict[str, Any]:
    """It may be in UTF-8, UTF-16 or UTF-32."""
    body = await read_body(request, MAX_BODY_BYTES)
    try:
        utf8 = body.decode(json.detect_encoding(body), "surrogatepass").encode()
        _check_structure(utf8)
        value = msgspec.json.decode(utf8)  # unlike `json.loads`, it refuses NaN and lone surrogates
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return value


async def read_body(request: Request, limit_bytes: int) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)), limit_bytes)
    chunks, size = [], 0
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                size += len(chunk)
                _check_size(size, limit_bytes)
                chunks.append(chunk)
    except TimeoutError:
        message = f"the body did not arrive within {BODY_TIMEOUT_S:.0f} s"
        raise RefusalError(408, message, headers={"Connection": "close"}) from None
    except ClientDisconnect:
        raise InvalidRequestError("the connection closed in the middle of the body") from None
    return b"".join(chunks)


def _check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise RefusalError(413, f"the body is over the limit of {limit_bytes / 2**20:g} MiB")


def _check_structure(body: bytes) -> None:
    if body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return
    # With escapes gone, every quote opens or closes a string, and brackets between those are text.
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(_DEPTH_STEPS, _NOT_STRUCTURE), np.int8)
    quotes = marks == ord('"')
    steps = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    if len(steps) > 2 * MAX_CONTAINERS:
        raise InvalidRequestError(f"the body has more than {MAX_CONTAINERS} arrays and objects")
    if steps.cumsum().max(initial=0) > MAX_DEPTH:
        raise InvalidRequestError(f"the body nests deeper than {MAX_DEPTH} levels")
