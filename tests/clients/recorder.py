"""A proxy on loopback that keeps every response, whichever client asked for it."""

import http.client
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Exchange:
    path: str
    status: int
    is_stream: bool
    text: str


@contextmanager
def recording(address: str) -> Iterator[tuple[str, list[Exchange]]]:
    """Yields the proxy's URL for the server at HOST:PORT, and the exchanges so far."""
    exchanges: list[Exchange] = []

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["content-length"]))
            upstream = http.client.HTTPConnection(address, timeout=600)
            upstream.request("POST", self.path, body, dict(self.headers))
            response = upstream.getresponse()
            data = response.read()
            upstream.close()
            content_type = response.headers["content-type"]
            is_stream = content_type == "text/event-stream"
            path = self.path.partition("?")[0]
            exchanges.append(Exchange(path, response.status, is_stream, data.decode()))
            self.send_response(response.status)
            self.send_header("content-type", content_type)
            self.end_headers()
            self.wfile.write(data)

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", exchanges
        finally:
            server.shutdown()
