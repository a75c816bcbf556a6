"""A `tandem up` on the CPU, for as long as a script needs it."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def completions_url(binary: str, model: str) -> Iterator[str]:
    ports = ["--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0"]
    command = [binary, "up", "--model", model, "--device", "cpu", *ports]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            yield f"http://{server.stdout.readline().split()[3]}/v1/completions"
        finally:
            server.terminate()
