"""What the chart makes of its values, and the other deployment files."""

import json
import re
import tomllib

import pytest
import yaml
from chart import CHART, ROOT, of_kind, render, run, selects, workloads
from pod import expand


def nested(key, value):
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def container(rendered, name):
    return workloads(rendered)[name]["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("example", "key", "value"),
    [
        ("cpu", "routr", {}),
        ("cpu", "router.replica", 2),
        ("cpu", "router.replicas", "two"),
        ("cpu", "router.ttftTarget", "fast"),
        ("cpu", "router.gapTarget", "0ms"),
        ("cpu", "models.Big_One", {}),
        ("cpu", "models.main.quantize", "int3"),
        ("cpu", "models.main.decode.kvMemory", "lots"),
        ("cpu", "models.main.decode.replicas", 0),
        ("cpu", "models.main.decode.gpus", 2),
        ("auto", "models.main.auto.replicas", 0),
        ("auto", "models.main.auto.gpus", 2),
        ("gpu", "models.main.auto", {}),
        ("cpu", "nodes.resources.limits.memory", "8GB"),
        ("cpu", "nodes.autoscaling.minReplicas", 9),
        ("cpu", "nodes.transport", "nccl"),
        ("rdma", "nodes.rdma.trafficClass", 256),
        ("cpu", "auth.apiKeys", ["two words"]),
        ("cpu", "etcd.external", ["etcd:2379"]),
        ("cpu", "etcd.externalSecret", "mine"),
        ("cpu", "etcd.userSecret", "mine"),
        ("cpu", "router.allowedOrigins", ["chat.example.com"]),
        ("cpu", "telemetry.sampleRatio", 2),
        ("gpu", "cache.existingClaim", "mine"),
        ("cpu", "nodes.tensorParallel", 9),
        ("gpu", "models.main.decode.tensorParallel", 2),
        ("machine", "nodes.tensorParallel", 3),
        ("machine", "nodes.gpus", 9),
        ("machine", "nodes.replicas", 2),
        ("machine", "nodes.transport", "tcp"),
        ("cpu", "nodes.resources", {"limits": {"nvidia.com/gpu": 1}}),
        ("cpu", "nodes.kvMemory", "1.2.3G"),
        ("cpu", "nodes.kvHost", "lots"),
        ("cpu", "nodes.kvDisk.size", "1TB"),
        ("cpu", "nodes.kvDisk.existingClaim", "mine"),
        ("cpu", "nodes.kvDisk", {"size": "1Gi", "existingClaim": "mine"}),
        ("cpu", "router.ttftTarget", "1.5.5s"),
        (
            "cpu",
            "models.main.prefill",
            {"replicas": 0, "autoscaling": {"enabled": True}},
        ),
    ],
)
def test_a_wrong_value_is_refused_by_its_key(example, key, value):
    with pytest.raises(RuntimeError, match=rf"[/.' ]{key.split('.')[-1]}\b"):
        render(example, nested(key, value))


def test_each_pod_has_a_volume_of_its_own_for_the_disk_tier():
    def volume(rendered, name):
        volumes = workloads(rendered)[name]["spec"]["template"]["spec"]["volumes"]
        return next(each for each in volumes if each["name"] == "kv-disk")

    alone = {"replicas": 1, "surge": False, "kvDisk": {"existingClaim": "mine"}}
    nodes = {"kvHost": "0", "kvDisk": {"size": "200Gi", "storageClass": "nvme"}}
    rendered = render("gpu", {"nodes": nodes, "models": {"main": {"decode": alone}}})
    flags = {"--kv-host=0", "--kv-disk=/kv-disk", "--kv-disk-size=200Gi"}
    assert flags <= set(container(rendered, "tandem-main-prefill")["args"])
    claim = volume(rendered, "tandem-main-prefill")["ephemeral"]["volumeClaimTemplate"]
    assert claim["spec"]["resources"]["requests"]["storage"] == "220Gi"
    assert claim["spec"]["storageClassName"] == "nvme"
    kept = volume(rendered, "tandem-main-decode")["persistentVolumeClaim"]
    assert kept == {"claimName": "mine"}
    both = {"prefill": alone, "decode": alone}
    with pytest.raises(RuntimeError, match="another pool has kvDisk.existingClaim"):
        render("gpu", {"nodes": nodes, "models": {"main": both}})


def test_a_pool_overrides_the_defaults_with_zeros_too():
    first = {
        "prefill": {"replicas": 0},
        "decode": {"gpus": 0, "surge": False},
        "maxModelLen": 1048576,
    }
    rendered = render("gpu", {"models": {"main": first, "other": {"model": "a/b"}}})
    all_of = workloads(rendered)
    assert all_of["tandem-main-prefill"]["spec"]["replicas"] == 0
    assert (
        all_of["tandem-main-decode"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"]
        == 0
    )
    on_cpu, on_gpu = (
        container(rendered, "tandem-main-decode"),
        container(rendered, "tandem-other-decode"),
    )
    assert {"--device=cpu", "--max-model-len=1048576"} <= set(on_cpu["args"])
    assert "nvidia.com/gpu" not in on_cpu["resources"]["limits"]
    assert (
        "--device=cuda:0" in on_gpu["args"]
        and on_gpu["resources"]["limits"]["nvidia.com/gpu"] == 1
    )
    assert on_gpu["image"].endswith("-cuda")


def test_an_auto_pool_takes_the_place_of_both_others():
    values = {
        "nodes": {"autoscaling": {"enabled": True}},
        "monitoring": {"podMonitor": True},
    }
    rendered = render("auto", values)
    name = "tandem-main-auto"
    assert set(of_kind(rendered, "Deployment")) == {"tandem-router", name}
    assert "--role=auto" in container(rendered, name)["args"]
    labels = workloads(rendered)[name]["spec"]["template"]["metadata"]["labels"]
    budget = of_kind(rendered, "PodDisruptionBudget")[name]
    monitor = of_kind(rendered, "PodMonitor")["tandem-nodes"]
    assert all(selects(each["spec"]["selector"], labels) for each in (budget, monitor))
    metrics = of_kind(rendered, "HorizontalPodAutoscaler")[name]["spec"]["metrics"]
    assert [each["pods"]["metric"]["name"] for each in metrics] == [
        "tandem_queued_tokens",
        "tandem_kv_usage_ratio",
    ]


def test_an_auto_pool_s_gpus_choose_the_image_and_single_has_no_such_pool():
    values = {"models": {"main": {"auto": {"gpus": 1}}}}
    assert container(render("cpu", values), "tandem-router")["image"].endswith("-cuda")
    with pytest.raises(RuntimeError, match="has pools"):
        render("machine", values)


def test_each_pool_has_its_own_width_with_a_gpu_for_each_rank():
    rendered = render("large")
    for name, width in [("tandem-main-prefill", 4), ("tandem-main-decode", 8)]:
        node = container(rendered, name)
        devices = ",".join(f"cuda:{rank}" for rank in range(width))
        assert {f"--tensor-parallel={width}", f"--device={devices}"} <= set(
            node["args"]
        )
        assert node["resources"]["limits"]["nvidia.com/gpu"] == width
        assert "/dev/shm" in [mount["mountPath"] for mount in node["volumeMounts"]]
    on_cpu = render("cpu", {"nodes": {"tensorParallel": 2}})
    args = container(on_cpu, "tandem-main-decode")["args"]
    assert {"--tensor-parallel=2", "--device=cpu"} <= set(args)


@pytest.mark.parametrize("example", ["gpu", "machine"])
def test_values_without_a_width_mean_one_rank(example):
    """`helm upgrade --reuse-values` takes no defaults from the new chart."""
    rendered = render(example, {"nodes": {"tensorParallel": None}})
    assert "cuda:0" in str(rendered) and "--tensor-parallel" not in str(rendered)


def test_a_user_s_variable_replaces_the_chart_s():
    mine = {"name": "TANDEM_LOG", "value": "debug"}
    rendered = render("machine", {"nodes": {"env": [mine]}})
    env = container(rendered, "tandem-single")["env"]
    assert [each for each in env if each["name"] == "TANDEM_LOG"] == [mine]


@pytest.mark.parametrize(
    ("args", "flags"), [([], ["--model=one"]), (["--model", "two"], ["--model"])]
)
def test_the_load_test_names_one_model(args, flags):
    values = {
        "models": {"main": {"servedNames": ["one", "two"]}, "other": {"model": "a/b"}},
        "loadtest": {"enabled": True, "args": args},
    }
    given = container(render("cpu", values), "tandem-loadtest-1")["args"]
    assert [arg for arg in given if arg.startswith("--model")] == flags


def test_a_traffic_class_reaches_the_pools_that_use_rdma():
    values = {
        "nodes": {"rdma": {"trafficClass": 106}},
        "models": {"main": {"decode": {"rdma": {"enabled": False}}}},
    }
    rendered = render("rdma", values)
    flag = "--rdma-traffic-class=106"
    assert flag in container(rendered, "tandem-main-prefill")["args"]
    assert flag not in container(rendered, "tandem-main-decode")["args"]


def test_rdma_pods_get_their_card_network_and_locked_memory():
    template = workloads(render("rdma"))["tandem-main-prefill"]["spec"]["template"]
    [node] = template["spec"]["containers"]
    assert template["metadata"]["annotations"] == {
        "k8s.v1.cni.cncf.io/networks": "rdma"
    }
    assert (
        node["resources"]["limits"]["rdma/hca"] == 1
        and "--transport=rdma" in node["args"]
    )
    assert node["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    assert (
        f"setcap cap_ipc_lock=ep {node['command'][0]}"
        in (ROOT / "deploy/Dockerfile").read_text()
    )


@pytest.mark.parametrize(
    ("example", "name"), [("cpu", "tandem-router"), ("machine", "tandem-single")]
)
def test_a_front_listens_on_both_families_and_is_insecure_only_without_keys(
    example, name
):
    values = {
        "auth": {"apiKeys": ["urgent priority=-2", "named name=team-a priority=1"]},
        "router": {"allowedOrigins": ["https://a.test", "http://localhost:3000"]},
    }
    args = set(container(render(example, values), name)["args"])
    origins = "--allowed-origin=https://a.test,http://localhost:3000"
    assert {"--http=[::]:8000", "--grpc=[::]:50051", origins} <= args
    assert "--insecure" not in args
    keyless = render(example, {"auth": {"enabled": False}})
    assert "--insecure" in container(keyless, name)["args"]


def test_routers_and_nodes_get_etcd_s_user():
    etcd = {"external": ["https://etcd:2379"], "userSecret": "login"}
    rendered = render("cpu", {"etcd": etcd})
    source = {"secretKeyRef": {"name": "login", "key": "password"}}
    for name in ("tandem-router", "tandem-main-decode"):
        env = container(rendered, name)["env"]
        assert {"name": "TANDEM_ETCD_PASSWORD", "valueFrom": source} in env


def test_text_stays_text():
    text = ' a: "b" #c\n- $(POD_IP) $$ {{ d }}\\ é\n'
    rendered = render(
        "cpu",
        {
            "models": {"main": {"model": text, "chatTemplate": text}},
            "nodes": {"extraArgs": [text]},
        },
    )
    args = [
        expand(arg, {"POD_IP": "1.2.3.4"})
        for arg in container(rendered, "tandem-main-decode")["args"]
    ]
    assert {text, f"--model={text}"} <= set(args)
    assert of_kind(rendered, "ConfigMap")["tandem-main-template"]["data"] == {
        "chat.jinja": text
    }


def test_the_network_policies_let_in_only_those_who_need_to():
    values = {
        "models": {"other": {"auto": {}}},
        "loadtest": {"enabled": True},
        "networkPolicy": {"clients": []},
    }
    rendered = render("cpu", values)
    pods = [
        each["spec"]["template"]["metadata"]["labels"]
        for each in workloads(rendered).values()
    ]
    pods = {labels["app.kubernetes.io/component"]: labels for labels in pods} | {
        "stranger": {}
    }

    def callers(target, port):
        policies = [
            each["spec"] for each in of_kind(rendered, "NetworkPolicy").values()
        ]
        [policy] = [
            each for each in policies if selects(each["podSelector"], pods[target])
        ]
        rules = [
            rule
            for rule in policy["ingress"]
            if {"port": port} in rule.get("ports", [{"port": port}])
        ]
        peers = [
            peer["podSelector"]
            for rule in rules
            for peer in rule["from"]
            if "namespaceSelector" not in peer
        ]
        return {
            name
            for name, labels in pods.items()
            if any(selects(peer, labels) for peer in peers)
        }

    members = {"router", "prefill", "decode", "auto"}
    assert callers("router", 50051) == {"loadtest"}
    assert all(callers(node, 7000) == members for node in members - {"router"})
    assert (callers("etcd", 2379), callers("etcd", 2380)) == (
        members | {"etcd"},
        {"etcd"},
    )


def test_the_chart_and_the_compose_file_have_the_release_of_the_binary():
    release = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"][
        "version"
    ]
    compose = json.loads(
        run(
            "docker-compose",
            "-f",
            ROOT / "deploy/compose.yaml",
            "config",
            "--format=json",
        )
    )
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == release
    assert compose["services"]["decode"]["image"] == f"tandem:{release}"


def test_the_workflow_is_valid_and_uses_the_workspace_s_rust():
    workflow = ROOT / ".github/workflows/ci.yaml"
    run("actionlint", workflow)
    [rust] = re.findall(r'rust-version = "(.*)"', (ROOT / "Cargo.toml").read_text())
    assert (
        f'"{rust}"' in workflow.read_text()
        and f"rust:{rust}-" in (ROOT / "deploy/Dockerfile").read_text()
    )
