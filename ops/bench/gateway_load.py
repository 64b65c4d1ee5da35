"""Callers that each send another request as soon as they have its answer."""

import asyncio
import contextlib
import itertools
import re
import statistics
import time
from dataclasses import dataclass

import grpc
import uvloop

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Http:
    """Plain sockets: an HTTP library would use more CPU than some of the servers do."""

    port: int
    path: str
    body: bytes
    token: str

    def request(self) -> bytes:
        head = f"POST {self.path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {self.token}\r\n"
        return f"{head}Content-Type: application/json\r\nContent-Length: {len(self.body)}\r\n\r\n".encode() + self.body

    def requests(self) -> list[bytes]:
        return [self.request()]

    @contextlib.asynccontextmanager
    async def callers(self, count: int):
        requests = itertools.cycle(self.requests())

        def caller(reader, writer):
            async def call() -> bytes:
                writer.write(next(requests))
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(_LENGTH.search(head)[1]))
                if not head.startswith(b"HTTP/1.1 200"):
                    raise ConnectionError(f"{self.path} answered {head[9:12].decode()}: {body[:200]}")
                return body

            return call

        connections = [await asyncio.open_connection("127.0.0.1", self.port) for _ in range(count)]
        try:
            yield [caller(*each) for each in connections]
        finally:
            for _, writer in connections:
                writer.close()


@dataclass(frozen=True)
class Grpc:
    port: int
    body: bytes
    token: str

    @contextlib.asynccontextmanager
    async def callers(self, count: int):
        async with grpc.aio.insecure_channel(f"127.0.0.1:{self.port}") as channel:
            infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
            yield [lambda: infer(self.body, metadata=[("authorization", f"Bearer {self.token}")])] * count


@dataclass(frozen=True)
class Measured:
    requests: int
    per_second: float
    p50_ms: float
    p99_ms: float


def once(target: Http | Grpc) -> bytes:
    async def call() -> bytes:
        async with target.callers(1) as (caller,):
            return await caller()

    return uvloop.run(call())


def measure(target: Http | Grpc, clients: int, seconds: float) -> Measured:
    latencies: list[float] = []

    async def repeat(caller, deadline: float) -> None:
        while (started := time.perf_counter()) < deadline:
            await caller()
            latencies.append(time.perf_counter() - started)

    async def load() -> float:
        async with target.callers(clients) as callers:
            started = time.perf_counter()
            await asyncio.gather(*(repeat(each, started + seconds) for each in callers))
            return time.perf_counter() - started

    elapsed = uvloop.run(load())
    percentiles = statistics.quantiles(latencies, n=100)
    return Measured(len(latencies), len(latencies) / elapsed, percentiles[49] * 1000, percentiles[98] * 1000)
