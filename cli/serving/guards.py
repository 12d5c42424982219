"""Who may ask, how much, and the form in which a request is refused."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
import itertools
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from aiohttp import web

from tfl.graphio.diagnostics import TflError

MOST_NESTING, MOST_INSTANCES = 32, 1024
BODY_SECONDS = 60
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_NO_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STATUS = {
    "too-large": 413,
    "memory": 503,
    "changed": 503,
    "device": 500,
}  # Of a TflError, by its code. Others are 400.
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_NOT_FOR_CLIENTS = re.compile(r"(?<![\w'-])--[a-z]|\bthe source\b|\{file: ")  # Flags, and a source's settings.


def _help_for_clients(help: str) -> str:
    """Its advice up to the first piece that only a user of the command line could follow."""
    pieces = re.split("(?=; |, or )", help)
    return "".join(itertools.takewhile(lambda piece: not _NOT_FOR_CLIENTS.search(piece), pieces))


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: TflError) -> Refusal:
        first = error.first
        message = "; ".join(filter(None, (first.message, *first.notes, _help_for_clients(first.help or ""))))
        return cls(
            _STATUS.get(first.code, 400), message, "context_length_exceeded" if first.code == "context" else None
        )

    def as_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, path: str) -> web.Response:
        """TensorFlow Serving's errors are a text, and OpenAI's a mapping."""
        body = {"error": str(self)} if path.startswith("/v1/models/") else self.as_openai()
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
        return web.json_response(body, status=self.status, headers=headers.get(self.status))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


@dataclass(frozen=True)
class Access:
    key: str | None
    hosts: Collection[str] | None  # That a Host header may name, apart from this machine. None allows any.

    def check(self, request: web.Request) -> None:
        """A web page can make a browser send requests here: under the page's own name, or from its own origin."""
        host = request.headers.get("Host", "")
        if self.hosts is not None and not (is_loopback(name := _host_name(host)) or name in self.hosts):
            raise Refusal(403, "the Host header does not name this machine; a proxy's name needs --allow-host")
        if (origin := request.headers.get("Origin")) is not None and origin.partition("://")[2] != host:
            raise Refusal(403, "requests from other sites' pages are refused")
        if self.key and request.path != "/health":
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode(errors="replace"), self.key.encode(errors="replace"))
            if scheme.lower() != "bearer" or not is_right:
                raise Refusal(401, "send the server's key, as Authorization: Bearer KEY", "invalid_api_key")


def _host_name(header: str) -> str:
    try:
        return "" if "@" in header else urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


async def json_body(request: web.Request) -> dict[str, Any]:
    """Whatever its Content-Type, since curl's default is that of a form."""
    async with asyncio.timeout(BODY_SECONDS):
        data = await request.read()
    too_deep = Refusal(400, f"the body is nested deeper than the limit of {MOST_NESTING}")
    try:
        body = json.loads(data.decode("utf-8-sig"))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Refusal(400, f"the body is not valid JSON in UTF-8: {error}") from None
    if data.count(b"[") + data.count(b"{") > MOST_NESTING and _depth(data) > MOST_NESTING:
        raise too_deep
    if not isinstance(body, dict):
        raise Refusal(400, "the body must be a JSON object")
    return body


def _depth(data: bytes) -> int:
    brackets = np.frombuffer(_STRING.sub(b"", data).translate(None, _NO_BRACKETS), np.uint8)
    return int(np.cumsum(np.where(np.isin(brackets, list(b"[{")), 1, -1), dtype=np.int32).max(initial=0))


def require_few(count: int, what: str) -> None:
    if not count:
        raise Refusal(400, f"the request has no {what}")
    if count > MOST_INSTANCES:
        raise Refusal(413, f"the request has {count:,} {what}, past the limit of {MOST_INSTANCES:,}")
