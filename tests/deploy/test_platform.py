"""The values for labels, accounts, volumes, variables, security contexts and digests, as rendered."""

import pytest
from chart import merged, of_kind, platform_values, render, workloads

DIGEST = "sha256:" + "ab" * 32
MONITORING = {"monitoring": {"podMonitor": True, "alerts": True, "dashboard": True}}


def templates(rendered):
    return {
        name.removeprefix("tandem-"): workload["spec"]["template"]
        for name, workload in workloads(rendered).items()
    }


def mounted(pod):
    """The volume at each path."""
    volumes = {volume["name"]: volume for volume in pod.get("volumes", [])}
    mounts = pod["containers"][0]["volumeMounts"]
    return {mount["mountPath"]: volumes.get(mount["name"]) for mount in mounts}


def test_every_object_gets_the_common_labels_and_annotations_and_keeps_its_own():
    rendered = render("gpu", platform_values(MONITORING))
    for each in rendered:
        metadata = each["metadata"]
        assert metadata["labels"]["example.test/cost-center"] == "4711"
        assert metadata["labels"]["app.kubernetes.io/instance"] == "tandem"
        assert metadata["annotations"]["example.test/owner"] == "ml@example.test"
    claim = of_kind(rendered, "PersistentVolumeClaim")["tandem-cache"]["metadata"]
    assert claim["annotations"]["helm.sh/resource-policy"] == "keep"
    dashboard = of_kind(rendered, "ConfigMap")["tandem-dashboard"]["metadata"]
    assert dashboard["labels"]["grafana_dashboard"] == "1"
    for kind, exposure in [
        ("Service", "internal"),
        ("Ingress", "public"),
        ("HTTPRoute", "public"),
        ("InferencePool", "public"),
    ]:
        labels = of_kind(rendered, kind)["tandem"]["metadata"]["labels"]
        assert labels["exposure"] == exposure


def test_no_selector_or_claim_template_takes_a_user_s_label():
    def immutable(values):
        return {
            (each["kind"], each["metadata"]["name"], field): each["spec"][field]
            for each in render("cpu", values)
            for field in ("selector", "podSelector", "volumeClaimTemplates")
            if field in each.get("spec", {}) and each["kind"] != "InferencePool"
        }

    assert immutable(platform_values(MONITORING)) == immutable(MONITORING)


@pytest.mark.parametrize(
    ("name", "tier", "group", "account", "source", "path"),
    [
        ("router", "router", 10, "router", "router-env", "/etc/bundle"),
        ("main-prefill", "node", 20, "models", "proxy", "/weights"),
        ("main-decode", "decode", 20, "decode", "proxy", "/weights"),
        ("etcd", "etcd", 30, "etcd", "etcd-env", "/backup"),
        ("loadtest-1", "loadtest", 40, "loadtest", "loadtest-env", "/workload"),
    ],
)
def test_each_workload_merges_its_own_values_over_the_common_ones(
    name, tier, group, account, source, path
):
    decode = {"podLabels": {"tier": "decode"}, "serviceAccountName": "decode"}
    values = platform_values({"models": {"main": {"decode": decode}}})
    template = templates(render("cpu", values))[name]
    labels = {"team": "ml", "audited": "true", "tier": tier}
    assert labels.items() <= template["metadata"]["labels"].items()
    has_sidecar = template["metadata"]["annotations"]["sidecar.istio.io/inject"]
    assert has_sidecar == ("true" if name == "router" else "false")

    pod = template["spec"]
    assert pod["serviceAccountName"] == account and pod["automountServiceAccountToken"]
    assert pod["securityContext"]["runAsUser"] == 1000680000
    assert pod["securityContext"]["supplementalGroups"] == [group]
    assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
    assert mounted(pod)[path]

    [container] = pod["containers"]
    [variables] = container["envFrom"]
    assert (variables.get("secretRef") or variables["configMapRef"])["name"] == source
    context = container["securityContext"]
    assert context["seLinuxOptions"] == {"level": "s0:c26,c5"}
    assert context["capabilities"]["drop"] == ["ALL"]
    assert context["readOnlyRootFilesystem"] == (not name.startswith("main"))


def test_a_single_pod_takes_the_lists_of_router_and_nodes_with_each_entry_once():
    pod = templates(render("machine", platform_values()))["single"]["spec"]
    assert len(pod["containers"][0]["envFrom"]) == 2
    names = [volume["name"] for volume in pod["volumes"]]
    assert (names.count("bundle"), names.count("weights")) == (1, 1)


def test_by_default_pods_have_the_namespace_s_account_and_no_token():
    rendered = render("cpu", {"loadtest": {"enabled": True}})
    assert not of_kind(rendered, "ServiceAccount")
    for template in templates(rendered).values():
        assert "serviceAccountName" not in template["spec"]
        assert template["spec"]["automountServiceAccountToken"] is False


@pytest.mark.parametrize(
    ("account", "made", "used"),
    [({"create": True}, ["tandem"], "tandem"), ({"name": "123"}, [], "123")],
)
def test_an_account_is_made_or_only_named(account, made, used):
    rendered = render("cpu", {"serviceAccount": account})
    assert list(of_kind(rendered, "ServiceAccount")) == made
    assert templates(rendered)["etcd"]["spec"]["serviceAccountName"] == used


def test_a_platform_that_assigns_ids_gets_pods_without_any():
    for template in templates(render("cpu", {"platformAssignsIds": True})).values():
        context = template["spec"]["securityContext"]
        assert not {"runAsUser", "runAsGroup", "fsGroup"} & set(context)
        assert context["runAsNonRoot"]


def test_rdma_keeps_its_capability_beside_the_user_s():
    values = {"securityContext": {"capabilities": {"add": ["SYS_NICE"]}}}
    [node] = templates(render("rdma", values))["main-decode"]["spec"]["containers"]
    assert node["securityContext"]["capabilities"]["add"] == ["SYS_NICE", "IPC_LOCK"]


def test_a_mount_takes_the_place_of_an_empty_dir_but_not_of_a_claim():
    volume = {"name": "cache", "hostPath": {"path": "/nvme"}}
    mount = {"name": "cache", "mountPath": "/cache/"}
    values = {"nodes": {"extraVolumes": [volume], "extraVolumeMounts": [mount]}}
    paths = mounted(templates(render("cpu", values))["main-decode"]["spec"])
    assert paths["/cache/"] == volume and "/cache" not in paths
    with pytest.raises(RuntimeError, match="extraVolumes has the name cache"):
        render("cpu", merged(values, {"cache": {"create": True}}))


@pytest.mark.parametrize(
    ("tag", "image"), [("", f"tandem@{DIGEST}"), ("v1", f"tandem:v1@{DIGEST}")]
)
def test_a_digest_pins_every_tandem_pod(tag, image):
    values = {"image": {"digest": DIGEST, "tag": tag}, "loadtest": {"enabled": True}}
    pods = templates(render("gpu", values))
    del pods["etcd"]
    assert {pod["spec"]["containers"][0]["image"] for pod in pods.values()} == {image}


def test_annotations_labels_and_mounts_stay_text():
    text = ' a: "b" #c\n---\n- $(POD_IP) {{ .Release.Name }}\\ <é>\n'
    labels = {"yes": "no", "number": "1e3", "null": "null", "empty": ""}
    mount = {"name": "tmp", "mountPath": "/" + text}
    values = {
        "commonLabels": labels,
        "commonAnnotations": {"note": text},
        "podAnnotations": {"note": text},
        "router": {"extraVolumeMounts": [mount]},
    }
    rendered = render("cpu", platform_values(values))
    for each in [*rendered, *templates(rendered).values()]:
        assert labels.items() <= each["metadata"]["labels"].items()
        assert each["metadata"]["annotations"]["note"] == text
    assert "/" + text in mounted(templates(rendered)["router"]["spec"])


def volume(name):
    return {"extraVolumes": [{"name": name, "emptyDir": {}}]}


def mount(name, path):
    return {"extraVolumeMounts": [{"name": name, "mountPath": path}]}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": {"digest": "sha256:abc"}}, "digest"),
        ({"image": {"digest": DIGEST, "tag": f"v1@{DIGEST}"}}, "has a digest too"),
        ({"commonLabels": {"team": 7}}, "team"),
        ({"commonLabels": {"team": "two words"}}, "team"),
        ({"commonLabels": {"two words": "a"}}, "two words"),
        ({"commonLabels": {"app.kubernetes.io/name": "a"}}, "commonLabels has the"),
        ({"podLabels": {"app.kubernetes.io/component": "etcd"}}, "podLabels has the"),
        ({"service": {"labels": {"app.kubernetes.io/managed-by": "a"}}}, "service.l"),
        ({"etcd": {"podLabels": {"app.kubernetes.io/instance": "a"}}}, "etcd: podL"),
        (
            {"models": {"main": {"decode": {"podLabels": {"tandem/model": "a"}}}}},
            "models.main.decode: podLabels has the label tandem/model",
        ),
        ({"serviceAccount": {"annotations": {"a": "b"}}}, "serviceAccount.create"),
        ({"router": {"envFrom": [{"secret": "a"}]}}, "envFrom"),
        ({"securityContext": {"fsGroup": 1}}, "fsGroup"),
        ({"podSecurityContext": {"runAsUser": 0}}, "needs runAsNonRoot: false"),
        ({"etcd": {"securityContext": {"runAsUser": 0}}}, "etcd: podSecurityContext"),
        ({"router": volume("keys")}, "router: extraVolumes has the name keys"),
        ({"etcd": volume("data")}, "etcd: extraVolumes has the name data"),
        ({"loadtest": {"enabled": True} | volume("results")}, "the name results"),
        ({"nodes": mount("lost", "/lost")}, "volume lost, which is not in"),
        ({"router": volume("a") | mount("a", "/etc/tandem/keys/")}, "has the path"),
    ],
)
def test_a_wrong_value_is_refused_with_its_cause(values, cause):
    with pytest.raises(RuntimeError, match=cause):
        render("cpu", values)
