"""The image's command, outside a container."""

import json
import os
import re
import subprocess
from http.client import HTTPConnection

from chart import ROOT
from network import require_own_namespace
from release import BINARY, MODEL

[COMMAND] = re.findall(
    r"^CMD (.*)", (ROOT / "deploy/Dockerfile").read_text(), re.MULTILINE
)
SMALL = {"TANDEM_MODEL": MODEL, "TANDEM_KV_MEMORY": "64MiB", "HF_HUB_OFFLINE": "1"}


def start(**variables):
    require_own_namespace()
    return subprocess.Popen(
        [BINARY, *json.loads(COMMAND)],
        env=os.environ | SMALL | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def status(address, **headers):
    connection = HTTPConnection(address, 8000, timeout=60)
    connection.request("GET", "/v1/models", headers=headers)
    return connection.getresponse().status


def test_the_image_refuses_to_serve_with_no_key():
    with start() as server:
        try:
            assert server.wait(60) == 1 and "--insecure" in server.stderr.read()
        finally:
            server.kill()


def test_an_insecure_image_serves_both_families_and_any_name_but_no_web_page():
    with start(TANDEM_INSECURE="true") as server:
        try:
            assert server.stdout.readline().startswith("Serving")
            assert status("127.0.0.1") == status("::1", Host="llm.test") == 200
            assert status("127.0.0.1", Origin="https://page.test") == 403
        finally:
            server.kill()
