"""A TCP proxy on loopback whose uplink can be slowed."""

import math
import socket
import threading
import time
from contextlib import suppress


class Proxy:
    """Passes connections from its own `port` on to another, with `rate` bytes a second upwards."""

    def __init__(self, target: int) -> None:
        self.rate, self.uploaded = math.inf, 0
        self._target, self._server = target, socket.create_server(("127.0.0.1", 0))
        self.port: int = self._server.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            node, _ = self._server.accept()
            link = socket.create_connection(("127.0.0.1", self._target))
            for ends in (node, link, True), (link, node, False):
                threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source: socket.socket, sink: socket.socket, is_upwards: bool) -> None:
        with source, suppress(OSError):
            while data := source.recv(4096):
                sink.sendall(data)
                if is_upwards:
                    self.uploaded += len(data)
                    time.sleep(len(data) / self.rate)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
