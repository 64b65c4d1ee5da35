"""uvicorn's HTTP connection, made to time out slow clients."""

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from inferq.display import size
from inferq.errors import InferqError
from inferq_gateway.web import error_reply

_PROGRESS_BYTES = 1_000_000
_HEAD_BYTES = 1_000_000


class Connection(HttpToolsProtocol):
    """It is watched by `tick`, since a timer for each request would slow small ones."""

    _moved = _head_bytes = _mark = 0
    _waited = 0.0
    _watched: object = None

    def pause_writing(self) -> None:
        """No more is written until the client has read what now waits, which counts as moved once it is sent."""
        self._moved += self.transport.get_write_buffer_size()
        super().pause_writing()

    def data_received(self, data: bytes | memoryview) -> None:
        self._moved += len(data)
        HttpToolsProtocol.data_received(self, data)
        if self.cycle and self.cycle.scope is self.scope:
            self._head_bytes = 0
        else:
            self._head_bytes += len(data)
            if self._head_bytes > _HEAD_BYTES:
                self._refuse(431, InferqError("too_large", f"The headers are over the limit of {size(_HEAD_BYTES)}."))

    def tick(self, seconds: float, limit: float) -> None:
        """Drops a client that has been waited for during `limit` seconds of one request, and has moved too little."""
        unsent = self.transport.get_write_buffer_size()
        moved = self._moved - unsent
        if self._watched is not self.cycle or moved - self._mark >= _PROGRESS_BYTES:
            self._watched, self._mark, self._waited = self.cycle, moved, 0
        elif unsent or self._awaits_request():
            self._waited += seconds
            if self._waited <= limit:
                return
            if unsent or (self.cycle and self.cycle.scope is self.scope and self.cycle.response_started):
                self.transport.abort()
            else:
                pace = f"{size(_PROGRESS_BYTES)} in {limit:g} s (INFERQ_GATEWAY_STALL_SECONDS)"
                self._refuse(408, InferqError("timeout", f"The request came at less than {pace}. Send it again."))

    def _awaits_request(self) -> bool:
        """A body that waits for the budget is not being read, or has not been asked for."""
        cycle = self.cycle
        if cycle is None or cycle.response_complete:
            return self.timeout_keep_alive_task is None
        return cycle.more_body and not cycle.waiting_for_100_continue and not self.flow.read_paused

    def _refuse(self, status: int, error: InferqError) -> None:
        reply = error_reply(self.scope.get("path", "") if self.scope else "", error, status)
        headers = b"".join(b"%s: %s\r\n" % each for each in (*reply.raw_headers, (b"connection", b"close")))
        self.transport.write(b"".join((STATUS_LINE[status], headers, b"\r\n", reply.body)))
        self.transport.close()
