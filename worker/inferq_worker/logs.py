"""Log lines for people, or as JSON."""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Literal

_PASSWORD = re.compile(r"(?<=://)[^/@\s]*@")


class _Formatter(logging.Formatter):
    def __init__(self, source: str, as_json: bool) -> None:
        super().__init__()
        self._source = source
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        message = _PASSWORD.sub("", super().format(record))
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        if not self._as_json:
            return f"{time} {record.levelname} {self._source}: {message}"
        job = {"job": record.job} if hasattr(record, "job") else {}
        return json.dumps({"time": time, "level": record.levelname, "source": self._source, **job, "message": message})


def configure(source: str, form: Literal["text", "json"], level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(source, form == "json"))
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for ours in ("inferq", "inferq_models", "inferq_worker", "inferq_gateway", "inferq_ops"):
        logging.getLogger(ours).setLevel(level)
