"""A real kube-apiserver with its etcd, on loopback. There are no controllers, so nothing that it stores runs."""

import json
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from chart import run
from waiting import until

ETCD = "http://127.0.0.1:12379"


@contextmanager
def apiserver(folder: Path) -> Iterator[Path]:
    """Yields a kubeconfig."""
    token, key = secrets.token_hex(16), folder / "accounts.key"
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", key, "2048")
    config = {
        "clusters": [
            {
                "name": "test",
                "cluster": {
                    "server": "https://127.0.0.1:6443",
                    "insecure-skip-tls-verify": True,
                },
            }
        ],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").touch(0o600)
    (folder / "config").write_text(json.dumps(config))
    commands = [
        [
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={ETCD}",
            f"--advertise-client-urls={ETCD}",
        ],
        [
            "kube-apiserver",
            f"--etcd-servers={ETCD}",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--bind-address=127.0.0.1",
            "--advertise-address=10.244.0.1",
            "--disable-admission-plugins=ServiceAccount",
        ],
    ]
    with ExitStack() as stack:
        for command in commands:
            log = stack.enter_context((folder / f"{command[0]}.log").open("w"))
            stack.callback(
                stack.enter_context(
                    subprocess.Popen(command, stdout=log, stderr=log)
                ).kill
            )
        ask = ["kubectl", f"--kubeconfig={folder}/config", "get", "--raw=/readyz"]
        until(
            f"the API server in {folder} is ready",
            lambda: (
                not subprocess.run(ask, capture_output=True, check=False).returncode
            ),
        )
        yield folder / "config"
