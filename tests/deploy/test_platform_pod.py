"""A running pod with a platform's user, variables and volume, in an InferencePool."""

import base64
import http.client
import json
import subprocess
from contextlib import closing

import pytest
from chart import of_kind, render
from network import require_own_namespace
from release import MODEL, Release

VALUES = {
    "models": {"main": {"model": MODEL, "draft": "lookup"}},
    "single": {"enabled": True, "prefill": 0},
    "cache": {"existingClaim": "models"},
    "podSecurityContext": {"runAsUser": 1000680000, "fsGroup": 1000680002},
    "router": {"envFrom": [{"secretRef": {"name": "variables"}}]},
    "nodes": {
        "kvMemory": "64MiB",
        "extraArgs": ["--chat-template=/etc/tandem/mine/chat.jinja"],
        "extraVolumes": [{"name": "mine", "configMap": {"name": "mine"}}],
        "extraVolumeMounts": [{"name": "mine", "mountPath": "/etc/tandem/mine"}],
    },
    "inferencePool": {"enabled": True, "endpointPicker": {"service": "picker"}},
    "networkPolicy": {"gateways": [{"podSelector": {}}]},
}
PROVIDED = [
    {
        "kind": "Secret",
        "metadata": {"name": "variables"},
        "data": {"TANDEM_API_KEY": base64.b64encode(b"sesame").decode()},
    },
    {
        "kind": "ConfigMap",
        "metadata": {"name": "mine"},
        "data": {"chat.jinja": "{{ messages[0].content }}"},
    },
]


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    """Calls the pod as a gateway or a picker does: at its own address, on the pool's port."""
    require_own_namespace()
    rendered = render("cpu", VALUES) + PROVIDED
    [port] = of_kind(rendered, "InferencePool")["tandem"]["spec"]["targetPorts"]
    with closing(Release(tmp_path_factory.mktemp("pod"), rendered)) as release:
        release.install()
        [pod] = release.serving

        def call(method, path, body=None, **headers):
            connection = http.client.HTTPConnection(pod.address, port["number"], 120)
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

        yield call


def test_it_takes_a_key_from_env_from_and_a_template_from_an_extra_volume(call):
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}]})
    status, text = call("POST", "/tokenize", body, authorization="Bearer sesame")
    assert (status, json.loads(text)["count"]) == (200, 1)


def test_the_picker_reads_the_load_and_nothing_else_without_a_key(call):
    status, page = call("GET", "/metrics/load")
    assert status == 200
    assert call("GET", "/metrics")[0] == call("GET", "/v1/models")[0] == 401
    # promtool parses with the picker's library, and names each family for its colon.
    checked = subprocess.run(
        ["promtool", "check", "metrics"],
        input=page,
        capture_output=True,
        text=True,
        check=False,
    )
    assert checked.stderr.splitlines() == [
        f"vllm:{name} metric names should not contain ':'"
        for name in (
            "cache_config_info",
            "kv_cache_usage_perc",
            "num_requests_running",
            "num_requests_waiting",
        )
    ]
