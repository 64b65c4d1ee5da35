"""Flower, behind a password and read-only unless told otherwise."""

import sys

from inferq.errors import InferqError
from inferq.settings import Settings
from inferq_worker import logs
from inferq_worker.celery_app import make_app

USER = "inferq"


def serve(settings: Settings, host: str, port: int, *, read_only: bool = True) -> None:
    import tornado.web
    from flower import urls
    from flower.app import Flower
    from flower.options import options
    from flower.views import monitor

    if not settings.flower_password:
        raise InferqError("bad_input", f"Flower needs a password for the user {USER}. Set INFERQ_FLOWER_PASSWORD.")
    logs.configure("flower", settings.log_format)
    options.address, options.port = host, port
    options.basic_auth = [f"{USER}:{settings.flower_password}"]
    options.read_only = read_only
    options.enable_events = False  # Workers always send them.
    options.max_tasks = 20_000
    options.purge_offline_workers = 3600
    options.tasks_columns = "name,uuid,state,args,runtime,worker,received,result,exception"
    # Flower leaves this page open even when it has a password.
    monitor.Metrics.get = tornado.web.authenticated(monitor.Metrics.get)
    app = make_app(settings)
    app.set_default()  # Flower looks results up through the default app.
    flower = Flower(capp=app, options=options, **urls.settings)
    flower.start_http_server()
    flower.start()


if __name__ == "__main__":
    serve(Settings.load(), sys.argv[1], int(sys.argv[2]))
