"""What the server tells Prometheus."""

from __future__ import annotations

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client import generate_latest as exposition

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        own = self.registry = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("tfl_requests", "Requests that have ended.", ["route", "status"], registry=own)
        self.seconds = Histogram(
            "tfl_request_seconds", "How long they took.", ["route"], buckets=_BUCKETS, registry=own
        )
        self.in_hand = Gauge("tfl_requests_in_hand", "Requests that wait or run.", registry=own)
        self.tokens = Counter("tfl_generated_tokens", "Tokens of a language model's answers.", registry=own)
        self.compilations = Counter(
            "tfl_compilations", "Steps that were compiled, or read from the cache.", registry=own
        )
        self.version = Gauge("tfl_model_version", "It goes up with each new model.", registry=own)

    async def page(self, request: web.Request) -> web.Response:
        return web.Response(body=exposition(self.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})


METRICS = web.AppKey("metrics", Metrics)
