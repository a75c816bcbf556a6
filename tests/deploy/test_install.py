"""The chart on a real API server."""

import json
import re

import pytest
from apiserver import apiserver
from chart import (
    CHART,
    ROOT,
    objects,
    of_kind,
    platform_values,
    run,
    values_flags,
    workloads,
)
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
# The kinds that other projects define, with their groups and plurals.
CUSTOM_KINDS = [
    ("PodMonitor", "monitoring.coreos.com", "podmonitors"),
    ("PrometheusRule", "monitoring.coreos.com", "prometheusrules"),
    ("HTTPRoute", "gateway.networking.k8s.io", "httproutes"),
    ("BackendTLSPolicy", "gateway.networking.k8s.io", "backendtlspolicies"),
    ("InferencePool", "inference.networking.k8s.io", "inferencepools"),
]


def definition(kind, group, plural):
    """Lets the API server store a kind, whose spec it will not check."""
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
        "metadata": {
            "name": f"{plural}.{group}",
            # A group under k8s.io has to have this.
            "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
        },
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
        for names in CUSTOM_KINDS:
            run("kubectl", "create", "-f-", given=json.dumps(definition(*names)))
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
            "metadata": workload["spec"]["template"]["metadata"] | {"name": name},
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


def make_restricted_namespace(namespace):
    run("kubectl", "create", "namespace", namespace)
    level = "pod-security.kubernetes.io/enforce=restricted"
    run("kubectl", "label", "namespace", namespace, level)


def helm(verb, namespace, example, values, *flags, chart=CHART):
    """Installs or upgrades, and returns the objects, in which the API server knows every field."""
    flags = ["-n", namespace, *values_flags(example), *flags]
    run("helm", verb, "tandem", chart, *flags, given=json.dumps(values))
    manifest = run("helm", "get", "manifest", "tandem", "-n", namespace)
    strictly = [
        "--dry-run=server",
        "--validate=strict",
        "--server-side",
        "--field-manager=helm",
    ]
    run("kubectl", "apply", *strictly, "-f-", given=manifest)
    return objects(manifest)


@pytest.mark.parametrize(
    "example", [None, "auto", "cpu", "gpu", "large", "machine", "rdma"]
)
def test_it_installs_upgrades_and_uninstalls(example):
    namespace = example or "plain"
    make_restricted_namespace(namespace)
    run("helm", "lint", "--strict", CHART, *values_flags(example), given="{}")

    def apply(verb, values):
        installed = helm(verb, namespace, example, values)
        if example == "rdma":
            with pytest.raises(
                RuntimeError,
                match=r'restricted:latest": unrestricted capabilities \([^)]*"IPC_LOCK"[^)]*\)\n',
            ):
                admit_pods(namespace, installed)
        else:
            admit_pods(namespace, installed)
        return installed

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
        example in ("auto", "gpu", "large", "machine", "rdma")
    )


@pytest.mark.parametrize("example", ["gpu", "machine"])
def test_it_installs_with_all_platform_values_under_restricted_pod_security(example):
    namespace = f"platform-{example}"
    make_restricted_namespace(namespace)

    def stored(kinds):
        return run("kubectl", "get", kinds, "-n", namespace, "-o", "name").split()

    admit_pods(namespace, helm("install", namespace, example, platform_values()))
    assert len(stored("serviceaccounts,ingresses,httproutes,inferencepools")) == 4

    values = platform_values()
    values["inferencePool"] = {"enabled": True, "existingPool": "theirs"}
    helm("upgrade", namespace, example, values)
    assert stored("inferencepools") == []

    # An InferencePool does not go with a TLS front.
    with_tls = {
        "inferencePool": {"enabled": False},
        "httpRoute": {"backendCaConfigMap": "front-ca"},
    }
    values = platform_values(EVERYTHING, with_tls)
    admit_pods(namespace, helm("upgrade", namespace, example, values))
    assert len(stored("backendtlspolicies")) == 1

    values = platform_values({"securityContext": {"allowPrivilegeEscalation": True}})
    with pytest.raises(RuntimeError, match="restricted:latest.*allowPrivilegeEsc"):
        admit_pods(namespace, helm("upgrade", namespace, example, values))


@pytest.fixture(scope="module")
def released_chart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    [commit] = re.findall(r"\nPREVIOUS = (\w+)", (ROOT / "Makefile").read_text())
    archive = folder / "chart.tar"
    path = CHART.relative_to(ROOT)
    run("git", "-C", ROOT, "archive", f"--output={archive}", commit, path)
    run("tar", "--extract", f"--file={archive}", f"--directory={folder}")
    return folder / path


@pytest.mark.parametrize("example", ["gpu", "machine"])
def test_the_released_chart_upgrades_to_all_platform_values(example, released_chart):
    namespace = f"released-{example}"
    make_restricted_namespace(namespace)
    helm("install", namespace, example, {}, chart=released_chart)
    # With this flag Helm keeps the old chart's defaults, so every new key is missing.
    admit_pods(namespace, helm("upgrade", namespace, None, {}, "--reuse-values"))

    least = {
        "ingress": {"enabled": True, "hosts": ["llm.test"]},
        "httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}]},
        "inferencePool": {"enabled": True, "endpointPicker": {"service": "picker"}},
        "networkPolicy": {"gateways": [{"podSelector": {}}]},
        "serviceAccount": {"create": True},
    }
    reused = helm("upgrade", namespace, None, least, "--reuse-values")
    fresh = helm("upgrade", namespace, example, least)
    for kind in ("Ingress", "HTTPRoute", "InferencePool", "ServiceAccount"):
        assert of_kind(reused, kind) == of_kind(fresh, kind) != {}

    admit_pods(namespace, helm("upgrade", namespace, example, platform_values()))
    run("helm", "rollback", "tandem", "1", "-n", namespace)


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
