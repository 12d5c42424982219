"""Listens, counts the requests in hand, and ends once those are answered."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from tfl.cli.output.terminal import note
from tfl.cli.serving import openai_api, tf_serving
from tfl.cli.serving.deployment import DEPLOYMENT, Deployment
from tfl.cli.serving.guards import BODY_SECONDS, Access, Refusal
from tfl.cli.serving.metrics import METRICS, Metrics
from tfl.graphio.diagnostics import TflError
from tfl.graphio.signals import ending_signals

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_BODIES_IN_HAND = 16  # Of the largest size. They bound the memory that waiting requests take.
_LEFT = 499  # The status under which a request is counted if its client went away.


@dataclass
class Server:
    deployment: Deployment
    metrics: Metrics
    access: Access
    most_bytes: int  # Of a body.
    most_in_hand: int
    logs_requests: bool
    _in_hand: int = 0
    _bytes_in_hand: int = 0
    _is_ending: bool = False

    def application(self) -> web.Application:
        @web.middleware
        async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
            return await self._counted(request, handler)

        app = web.Application(middlewares=[guarded], client_max_size=self.most_bytes)
        app[DEPLOYMENT], app[METRICS] = self.deployment, self.metrics
        app.add_routes([web.get("/health", self._health), web.get("/metrics", self.metrics.page)])
        app.add_routes([*openai_api.routes, *tf_serving.routes])
        self.metrics.in_hand.set_function(lambda: self._in_hand)
        self.metrics.version.set_function(lambda: served.version if (served := self.deployment.served) else 0)
        return app

    async def _health(self, request: web.Request) -> web.Response:
        state = "UNLOADING" if self._is_ending else "AVAILABLE" if self.deployment.served else "LOADING"
        return web.json_response({"status": state}, status=200 if state == "AVAILABLE" else 503)

    async def _counted(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Logs and metrics name the route's pattern, and nothing that the client wrote."""
        resource, start, status = request.match_info.route.resource, time.perf_counter(), _LEFT
        route = resource.canonical if resource else "other"
        try:
            response = await self._answered(request, handler, route)
            status = response.status
            return response
        finally:
            seconds = time.perf_counter() - start
            self.metrics.requests.labels(route, str(status)).inc()
            self.metrics.seconds.labels(route).observe(seconds)
            if self.logs_requests:
                note(f"{route} {status} {1000 * seconds:.1f} ms")

    async def _answered(self, request: web.Request, handler: Handler, route: str) -> web.StreamResponse:
        try:
            self.access.check(request)
            return await (self._in_turn(request, handler) if request.method == "POST" else handler(request))
        except Refusal as error:
            refusal = error
        except TflError as error:
            refusal = Refusal.of(error)
        except web.HTTPRequestEntityTooLarge:
            refusal = self._too_large()
        except web.HTTPException as error:
            refusal = Refusal(error.status, f"{error.reason}; see the manual's page on serving for the routes")
        except TimeoutError:
            refusal = Refusal(408, f"the body did not come within {BODY_SECONDS} seconds")
        except (ConnectionError, web.RequestPayloadError):
            refusal = Refusal(400, "the body broke off")
        except MemoryError:
            refusal = Refusal(503, "there is not enough memory")
        except Exception as error:  # Its message may quote the request.
            places = traceback.format_tb(error.__traceback__)[None if os.environ.get("TFL_DEBUG") else -1 :]
            note(f"internal error in {route}: {type(error).__name__}\n{''.join(places).rstrip()}")
            refusal = Refusal(500, f"internal error: {type(error).__name__}")
        return refusal.response(request.path)

    def _too_large(self) -> Refusal:
        return Refusal(
            413, f"the body is larger than the limit of {self.most_bytes // 2**20} MiB, which --max-body sets"
        )

    async def _in_turn(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        size = self.most_bytes // 4 if request.content_length is None else request.content_length  # Or it is chunked.
        if size > self.most_bytes:
            raise self._too_large()
        if request.headers.get("Content-Encoding", "identity").lower() != "identity":
            raise Refusal(415, "send the body without a Content-Encoding")
        if self._is_ending:
            raise Refusal(503, "the server is ending")
        if self._in_hand >= self.most_in_hand or self._bytes_in_hand + size > _BODIES_IN_HAND * self.most_bytes:
            raise Refusal(429, "the server's queue is full; try again soon")
        self._in_hand, self._bytes_in_hand = self._in_hand + 1, self._bytes_in_hand + size
        try:
            return await handler(request)
        finally:
            self._in_hand, self._bytes_in_hand = self._in_hand - 1, self._bytes_in_hand - size

    async def run(self, host: str, port: int, on_available: Callable[[str], None]) -> None:
        """Until a signal comes. A second one does not wait for the requests in hand."""
        logging.getLogger("aiohttp").setLevel(logging.CRITICAL + 1)  # It would quote malformed requests.
        runner = web.AppRunner(self.application(), handler_cancellation=True, auto_decompress=False, shutdown_timeout=2)
        await runner.setup()
        loop, signals = asyncio.get_running_loop(), asyncio.Queue[None]()
        for number in ending_signals():
            with contextlib.suppress(NotImplementedError):  # On Windows, Ctrl-C ends it at once.
                loop.add_signal_handler(number, signals.put_nowait, None)
        try:
            site = web.TCPSite(runner, host, port, backlog=1024)
            try:
                await site.start()
            except OSError as error:
                cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
                help = "choose another --port or --host"
                raise TflError(f"cannot listen on {host}, port {port}: {cause}", help=help, code="serve") from None
            url = f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
            await _first_of(signals.get(), self._serve(lambda: on_available(url)))
            self._is_ending = True
            await site.stop()
            await _first_of(signals.get(), self._drained())
        finally:
            await runner.cleanup()

    async def _serve(self, on_available: Callable[[], None]) -> None:
        await self.deployment.load()
        on_available()
        await self.deployment.follow()
        await asyncio.Future()

    async def _drained(self) -> None:
        while self._in_hand:
            await asyncio.sleep(0.01)


async def _first_of(*works: Awaitable[None]) -> None:
    done, pending = await asyncio.wait(map(asyncio.ensure_future, works), return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    for task in done:
        task.result()
