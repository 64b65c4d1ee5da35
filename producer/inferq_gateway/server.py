"""Serves HTTP and gRPC on one event loop, until a signal says to stop."""

import asyncio
import contextlib
import logging
import signal
import socket
from typing import Any, cast

import uvicorn
import uvloop

from inferq.aio import AsyncClient
from inferq.errors import InferqError
from inferq.host import allocator
from inferq.host.process import prepare_to_serve
from inferq.settings import Settings
from inferq_gateway import access
from inferq_gateway.app import make_app
from inferq_gateway.http_connection import Connection
from inferq_gateway.kserve import rpc
from inferq_gateway.kserve.intake import Intake
from inferq_gateway.kserve.protocol import Protocol
from inferq_gateway.memory.budget import Budget
from inferq_gateway.service import Service
from inferq_gateway.web import OWNER

log = logging.getLogger(__name__)

_GRACE_SECONDS = 2
_IDLE_SECONDS = 650  # longer than load balancers keep a connection, so that they never reuse a closed one
_BACKLOG = 4096


def serve(settings: Settings, host: str, port: int, grpc_port: int, *, no_token: bool = False) -> None:
    if no_token and not access.is_loopback(host):
        raise InferqError("forbidden", f"With --no-token the gateway serves loopback only, not {host}.")
    if not no_token and not settings.token:
        raise InferqError(
            "forbidden", "The gateway has no token. Set INFERQ_TOKEN, or pass --no-token to serve loopback without one."
        )
    prepare_to_serve()
    allocator.configure()
    tokens = None if no_token else access.Tokens(settings.token or "", settings.app_tokens)
    uvloop.run(_serve(settings, host, port, grpc_port, tokens))


class _Http(uvicorn.Server):
    def capture_signals(self) -> Any:
        """uvicorn would raise the signal again at its end, before the jobs of waiting callers are cancelled."""
        return contextlib.nullcontext()


async def _watch_clients(http: _Http, intake: Intake, limit: float) -> None:
    """Counts ticks, not time, so that a client is not blamed for a pause of the event loop."""
    seconds = min(1, limit / 4)
    while True:
        await asyncio.sleep(seconds)
        intake.tick(seconds)
        for connection in list(http.server_state.connections):
            cast(Connection, connection).tick(seconds, limit)


async def _serve(settings: Settings, host: str, port: int, grpc_port: int, tokens: access.Tokens | None) -> None:
    async with AsyncClient(settings) as q:
        budget, apps = Budget(settings), tokens.of_apps if tokens else {}
        clients = {OWNER: q} | {app: q.as_app(app, token) for app, token in apps.items()}
        kserves = {caller: Protocol(Service(client, budget)) for caller, client in clients.items()}
        config = uvicorn.Config(
            make_app(kserves, tokens),
            http=Connection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        intake = Intake(budget, settings)
        http, grpc = _Http(config), rpc.make_server(kserves, intake, tokens)
        family, address = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
        try:
            listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            raise InferqError("unavailable", f"Cannot listen on {address}:{port}: {error.strerror}.") from None
        try:
            grpc_port = grpc.add_insecure_port(f"{address}:{grpc_port}")
        except RuntimeError:
            raise InferqError("unavailable", f"Cannot listen on {address}:{grpc_port}. Is the port taken?") from None

        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await grpc.start()
        serving = asyncio.create_task(http.serve([listener]))
        serving.add_done_callback(lambda _: stop.set())
        log.info("Serving http://%s:%d, and gRPC on %s:%d.", address, listener.getsockname()[1], address, grpc_port)
        watching = asyncio.create_task(_watch_clients(http, intake, settings.gateway_stall_seconds))
        await stop.wait()
        watching.cancel()
        http.should_exit = True
        await asyncio.gather(serving, grpc.stop(_GRACE_SECONDS))
        await asyncio.gather(*http.server_state.tasks, return_exceptions=True)
        await asyncio.gather(*(each.service.close() for each in kserves.values()))
