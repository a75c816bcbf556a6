from collections.abc import Iterator
from contextlib import closing

import pytest
from chart import render
from network import require_own_namespace
from release import MODEL, Release

VALUES = {
    "models": {
        "main": {
            "model": MODEL,
            "servedNames": ["smol"],
            "chatTemplate": "{{ messages[0].content }}",
        }
    },
    "router": {
        "replicas": 2,
        "disaggregate": "always",
        "ttftTarget": "60s",
        "gapTarget": "60s",
    },
    "cache": {"existingClaim": "models"},
    "monitoring": {"podMonitor": True},
    "loadtest": {
        "enabled": True,
        "args": ["--requests=3", "--prompt-tokens=20", "--output-tokens=8"],
    },
}


@pytest.fixture(scope="module")
def release(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Release]:
    """The trial on CPUs, running."""
    require_own_namespace()
    with closing(
        Release(tmp_path_factory.mktemp("pods"), render("cpu", VALUES))
    ) as running:
        running.install()
        yield running
