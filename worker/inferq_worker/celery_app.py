"""The Celery app, as workers and Flower configure it."""

from typing import Any
from urllib.parse import urlsplit

from celery import Celery

from inferq.jobstore import keys
from inferq.jobstore.connection import SOCKET_SECONDS
from inferq.settings import DEFAULT_POOL, Settings


def make_app(settings: Settings) -> Any:
    url = settings.redis_url or ""
    options: dict[str, Any] = {"socket_timeout": SOCKET_SECONDS, "socket_connect_timeout": SOCKET_SECONDS / 2}
    if url.startswith("sentinel://"):
        sentinel = {"password": settings.sentinel_password, "socket_timeout": 1, "socket_connect_timeout": 1}
        options |= {"master_name": settings.redis_master, "sentinel_kwargs": sentinel}
    if url.startswith("rediss://") and "ssl_cert_reqs" not in url:
        # redis-py verifies certificates unless told not to, and Celery only when told to.
        url += f"{'&' if urlsplit(url).query else '?'}ssl_cert_reqs=required"
    app = Celery("inferq", set_as_current=False)
    app.conf.update(
        # Unlike broker_url, these two are not overridden by another app's CELERY_BROKER_URL.
        broker_read_url=url,
        broker_write_url=url,
        broker_url=url,
        broker_transport_options={**options, "health_check_interval": 5},
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        result_backend=url,
        result_backend_transport_options=options,
        accept_content=["json", "msgpack"],
        task_default_queue=keys.QUEUE + DEFAULT_POOL,
        worker_send_task_events=True,
        worker_detect_quorum_queues=False,
        worker_hijack_root_logger=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    return app
