"""`inferq gateway`."""

from typing import Annotated

import typer

from inferq.host.home import up_notice


def gateway(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port for HTTP.")] = 8000,
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, help="The port for gRPC.")] = 8001,
    no_token: Annotated[bool, typer.Option("--no-token", help="Ask for no token, and serve loopback only.")] = False,
) -> None:
    """Serve HTTP and gRPC in front of the running stack, or of the deployment that INFERQ_REDIS_URL names."""
    from inferq.settings import Settings
    from inferq_gateway.server import serve
    from inferq_worker import logs

    settings = Settings.load()
    if not settings.token and not settings.redis_url:
        published = up_notice(settings.home).read() or {}
        settings = settings.model_copy(update={"token": published.get("INFERQ_TOKEN")})
    logs.configure("gateway", settings.log_format)
    serve(settings, host, port, grpc_port, no_token=no_token)
