"""The chart on a real API server."""

import json

import pytest
from apiserver import apiserver
from chart import CHART, objects, of_kind, run, values_flags, workloads
from network import require_own_namespace

EVERYTHING = {
    "models": {"main": {"chatTemplate": "{{ messages[0].content }}"}},
    "hub": {"token": "hf_sesame"},
    "auth": {"apiKeys": ["sesame"]},
    "tls": {"front": {"existingSecret": "front"}},
    "telemetry": {"otlpEndpoint": "http://collector:4318", "sampleRatio": 0.25},
    "monitoring": {
        "podMonitor": True,
        "alerts": True,
        "dashboard": True,
        "labels": {"release": "prometheus"},
    },
    "loadtest": {"enabled": True},
}
POOLS = {"nodes": {"autoscaling": {"enabled": True}}}


def definition(kind):
    """Lets the API server store one of the Prometheus Operator's kinds."""
    group, plural = "monitoring.coreos.com", kind.lower() + "s"
    schema = {
        "openAPIV3Schema": {
            "type": "object",
            "x-kubernetes-preserve-unknown-fields": True,
        }
    }
    versions = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": versions,
        },
    }


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    require_own_namespace()
    with (
        apiserver(tmp_path_factory.mktemp("kubernetes")) as config,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("KUBECONFIG", str(config))
        for kind in ("PodMonitor", "PrometheusRule"):
            run("kubectl", "create", "-f-", given=json.dumps(definition(kind)))
        run("kubectl", "wait", "--for=condition=Established", "crd", "--all")
        yield


def admit_pods(namespace, installed):
    """Pod Security judges only pods, so this offers one of each workload."""
    for name, workload in workloads(installed).items():
        spec = workload["spec"]["template"]["spec"]
        claims = [
            each["metadata"]["name"]
            for each in workload["spec"].get("volumeClaimTemplates", [])
        ]
        volumes = spec.get("volumes", []) + [
            {"name": n, "persistentVolumeClaim": {"claimName": n}} for n in claims
        ]
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name},
            "spec": spec | {"volumes": volumes},
        }
        run(
            "kubectl",
            "create",
            "-n",
            namespace,
            "--dry-run=server",
            "--validate=strict",
            "-f-",
            given=json.dumps(pod),
        )


@pytest.mark.parametrize("example", [None, "cpu", "gpu", "large", "machine", "rdma"])
def test_it_installs_upgrades_and_uninstalls(example):
    namespace = example or "plain"
    run("kubectl", "create", "namespace", namespace)
    run(
        "kubectl",
        "label",
        "namespace",
        namespace,
        "pod-security.kubernetes.io/enforce=restricted",
    )
    run("helm", "lint", "--strict", CHART, *values_flags(example), given="{}")

    def apply(verb, values):
        run(
            "helm",
            verb,
            "tandem",
            CHART,
            "-n",
            namespace,
            *values_flags(example),
            given=json.dumps(values),
        )
        manifest = run("helm", "get", "manifest", "tandem", "-n", namespace)
        strictly = [
            "--dry-run=server",
            "--validate=strict",
            "--server-side",
            "--field-manager=helm",
        ]
        run("kubectl", "apply", *strictly, "-f-", given=manifest)
        if example == "rdma":
            with pytest.raises(
                RuntimeError,
                match=r'restricted:latest": unrestricted capabilities \([^)]*"IPC_LOCK"[^)]*\)\n',
            ):
                admit_pods(namespace, objects(manifest))
        else:
            admit_pods(namespace, objects(manifest))
        return objects(manifest)

    first = apply("install", {})
    assert apply("upgrade", {}) == first, (
        "an upgrade that changes nothing makes new secrets, or restarts pods"
    )
    everything = EVERYTHING | ({} if example == "machine" else POOLS)
    apply("upgrade", everything)
    last = apply("upgrade", everything | {"image": {"tag": "next"}})
    old, new = (
        of_kind(each, "Secret")["tandem-keys"]["data"] for each in (first, last)
    )
    assert old["client-key"] == new["client-key"] and old["api-keys"] != new["api-keys"]

    run("helm", "uninstall", "tandem", "-n", namespace)
    kinds = ",".join({each["kind"] for each in last})
    left = run("kubectl", "get", kinds, "-n", namespace, "-o", "name").split()
    assert left == ["persistentvolumeclaim/tandem-cache"] * (
        example in ("gpu", "large", "machine", "rdma")
    )


def test_the_longest_names_fit():
    values = EVERYTHING | {
        "models": {"m" * 20: {}},
        "etcd": {"external": ["https://a:2379"], "externalSecret": "a"},
    }
    run(
        "helm",
        "install",
        "1." + "r" * 51,
        CHART,
        "--values=-",
        given=json.dumps(values),
    )
    run("helm", "install", "2." + "r" * 51, CHART)
    assert len(run("kubectl", "get", "deployments", "-o", "name").split()) == 6
