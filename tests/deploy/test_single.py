"""The pod for a whole machine, on the CPU and with TLS on its fronts."""

import base64
import signal
from contextlib import closing

from chart import render, run, workloads
from network import require_own_namespace
from release import MODEL, Release


def test_it_answers_the_load_test_and_drains(tmp_path):
    require_own_namespace()
    key, cert = tmp_path / "key", tmp_path / "cert"
    subject = [
        "-subj",
        "/CN=t",
        "-addext",
        "subjectAltName=DNS:tandem.shop.svc",
        "-addext",
        "basicConstraints=CA:FALSE",
    ]
    run(
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-noenc",
        "-keyout",
        key,
        "-out",
        cert,
        *subject,
    )
    files = {"ca.crt": cert, "tls.crt": cert, "tls.key": key}
    data = {
        name: base64.b64encode(file.read_bytes()).decode()
        for name, file in files.items()
    }
    values = {
        "models": {"main": {"model": MODEL, "draft": "lookup"}},
        "nodes": {"gpus": 0, "kvMemory": "64MiB"},
        "router": {"ttftTarget": "", "gapTarget": ""},
        "cache": {"create": False, "existingClaim": "models"},
        "tls": {"front": {"existingSecret": "front"}},
        "loadtest": {
            "enabled": True,
            "args": ["--requests=2", "--prompt-tokens=20", "--output-tokens=4"],
        },
    }
    rendered = [
        *render("machine", values),
        {"kind": "Secret", "metadata": {"name": "front"}, "data": data},
    ]
    with closing(Release(tmp_path, rendered)) as release:
        release.install()
        job = release.launch("loadtest", workloads(rendered)["tandem-loadtest-1"])
        assert job.process.wait(180) == 0, job.log()
        [pod] = release.serving
        pod.signal(signal.SIGTERM)
        assert pod.process.wait(60) == 0
