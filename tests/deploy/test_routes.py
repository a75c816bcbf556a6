"""What the Ingress, the HTTPRoute and the InferencePool publish, and to whom."""

import re

import pytest
from chart import ROOT, merged, of_kind, render, selects, workloads

GATEWAY = {"namespaceSelector": {"matchLabels": {"role": "gateway"}}}
PICKER = {"podSelector": {"matchLabels": {"app": "picker"}}}
ADMITTED = {"networkPolicy": {"gateways": [GATEWAY]}}
INGRESS = ADMITTED | {"ingress": {"enabled": True, "hosts": ["llm.test"]}}
ROUTE = ADMITTED | {"httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}]}}
POOL = ADMITTED | {
    "inferencePool": {"enabled": True, "endpointPicker": {"service": "picker"}}
}
FRONT_TLS = {"tls": {"front": {"existingSecret": "front"}}}
NGINX = "nginx.ingress.kubernetes.io/"


def only(kind, *values, example="cpu"):
    [found] = of_kind(render(example, merged(*values)), kind).values()
    return found


def backends(route):
    """The kind of backend for each path."""
    return {
        match["path"]["value"]: backend.get("kind", "Service")
        for rule in route["spec"]["rules"]
        for match in rule["matches"]
        for backend in rule["backendRefs"]
    }


def test_by_default_nothing_is_published_and_load_metrics_need_a_key():
    assert not of_kind(render("cpu"), "Ingress", "HTTPRoute", "InferencePool")
    assert "--public-load-metrics" not in str(render("cpu", INGRESS | ROUTE))


def test_an_ingress_publishes_only_v1_on_its_hosts():
    ingress = only("Ingress", INGRESS, {"ingress": {"tlsSecret": "llm"}})["spec"]
    backend = {"service": {"name": "tandem", "port": {"name": "http"}}}
    paths = [{"path": "/v1", "pathType": "Prefix", "backend": backend}]
    assert ingress == {
        "tls": [{"hosts": ["llm.test"], "secretName": "llm"}],
        "rules": [{"host": "llm.test", "http": {"paths": paths}}],
    }


def test_ingress_nginx_is_told_to_pass_long_responses_and_the_largest_body():
    limits = (ROOT / "services/router/src/limits.rs").read_text()
    [mebibytes] = re.findall(r"MAX_REQUEST_BYTES: usize = (\d+) << 20", limits)
    assert only("Ingress", INGRESS)["metadata"]["annotations"] == {
        NGINX + "proxy-body-size": f"{mebibytes}m",
        NGINX + "proxy-buffering": "off",
        NGINX + "proxy-read-timeout": "3600",
    }
    mine = {"ingress": {"annotations": {NGINX + "proxy-read-timeout": "90"}}}
    annotations = only("Ingress", INGRESS, FRONT_TLS, mine)["metadata"]["annotations"]
    assert annotations[NGINX + "proxy-read-timeout"] == "90"
    assert annotations[NGINX + "backend-protocol"] == "HTTPS"


def test_a_route_publishes_only_v1_with_a_long_timeout():
    route = only("HTTPRoute", ROUTE, {"service": {"httpPort": 80}})
    assert route["spec"]["rules"] == [
        {
            "matches": [{"path": {"type": "PathPrefix", "value": "/v1"}}],
            "backendRefs": [{"name": "tandem", "port": 80}],
            "timeouts": {"request": "1h"},
        }
    ]
    route = only("HTTPRoute", ROUTE, POOL, {"httpRoute": {"timeout": ""}})
    assert ["timeouts" in rule for rule in route["spec"]["rules"]] == [False, False]


def test_a_gateway_verifies_a_tls_front_by_the_service_s_name():
    ca = {"httpRoute": {"backendCaConfigMap": "ca"}}
    policy = only("BackendTLSPolicy", ROUTE, FRONT_TLS, ca)["spec"]
    assert policy["validation"]["hostname"] == "tandem.shop.svc"
    assert policy["validation"]["caCertificateRefs"][0]["name"] == "ca"


@pytest.mark.parametrize(
    ("paths", "pooled"),
    [
        (
            ["/v1"],
            [
                "/v1/chat/completions",
                "/v1/completions",
                "/v1/responses",
                "/v1/messages",
            ],
        ),
        (["/v1/chat/", "/v1/models"], ["/v1/chat/completions"]),
        (["/v1/comp"], []),
    ],
)
def test_the_pool_gets_only_published_routes_that_generate(paths, pooled):
    route = only("HTTPRoute", ROUTE, POOL, {"httpRoute": {"paths": paths}})
    want = dict.fromkeys(paths, "Service") | dict.fromkeys(pooled, "InferencePool")
    assert backends(route) == want


@pytest.mark.parametrize(
    ("example", "front"), [("cpu", "tandem-router"), ("machine", "tandem-single")]
)
def test_the_pool_has_the_fronts_and_only_they_show_their_load(example, front):
    rendered = render(example, POOL | {"loadtest": {"enabled": True}})
    selector = of_kind(rendered, "InferencePool")["tandem"]["spec"]["selector"]
    for name, workload in workloads(rendered).items():
        template = workload["spec"]["template"]
        args = template["spec"]["containers"][0]["args"]
        assert selects(selector, template["metadata"]["labels"]) == (name == front)
        assert ("--public-load-metrics" in args) == (name == front)


def test_an_existing_pool_is_routed_to_and_not_made():
    pool = {"inferencePool": {"enabled": True, "existingPool": "theirs"}}
    rendered = render("cpu", ROUTE | pool)
    assert not of_kind(rendered, "InferencePool")
    assert "--public-load-metrics" in str(workloads(rendered)["tandem-router"])
    [backend] = only("HTTPRoute", ROUTE, pool)["spec"]["rules"][0]["backendRefs"]
    assert (backend["kind"], backend["name"]) == ("InferencePool", "theirs")


def test_gateways_and_pickers_reach_only_the_http_front():
    policy = {"networkPolicy": {"clients": [], "endpointPickers": [PICKER]}}
    policies = of_kind(render("cpu", merged(ROUTE, POOL, policy)), "NetworkPolicy")
    for peer in (GATEWAY, PICKER):
        reached = [
            (name, rule.get("ports"))
            for name, policy in policies.items()
            for rule in policy["spec"]["ingress"]
            if peer in rule["from"]
        ]
        assert reached == [("tandem-front", [{"port": 8000}])]


@pytest.mark.parametrize(
    ("kind", "values"),
    [("Ingress", INGRESS), ("HTTPRoute", ROUTE), ("InferencePool", POOL)],
)
def test_publishing_needs_keys_and_a_way_through_the_network_policy(kind, values):
    with pytest.raises(RuntimeError, match="would publish the API with no keys"):
        only(kind, values, {"auth": {"enabled": False}})
    assert only(kind, values, {"auth": {"enabled": False, "byGateway": True}})
    with pytest.raises(RuntimeError, match="needs networkPolicy.gateways"):
        only(kind, values, {"networkPolicy": {"gateways": []}})
    assert only(kind, values, {"networkPolicy": {"gateways": [], "enabled": False}})


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([INGRESS, {"ingress": {"hosts": []}}], "ingress.hosts is empty"),
        ([INGRESS, {"ingress": {"hosts": ["https://llm.test"]}}], "hosts"),
        ([INGRESS, {"ingress": {"paths": ["v1"]}}], "paths"),
        ([INGRESS, {"ingress": {"paths": []}}], "paths"),
        ([INGRESS, POOL, {"ingress": {"paths": ["/"]}}], "publish /metrics/load"),
        ([ROUTE, POOL, {"httpRoute": {"paths": ["/metrics"]}}], "publish /metrics/"),
        ([ROUTE, {"httpRoute": {"parentRefs": []}}], "parentRefs is empty"),
        ([ROUTE, {"httpRoute": {"timeout": "1 hour"}}], "timeout"),
        ([ROUTE, FRONT_TLS], "set httpRoute.backendCaConfigMap"),
        ([ROUTE, {"httpRoute": {"backendCaConfigMap": "ca"}}], "is for tls.front"),
        ([ADMITTED, {"inferencePool": {"enabled": True}}], "service is empty"),
        ([POOL, {"inferencePool": {"existingPool": "a"}}], "would be ignored"),
        ([POOL, FRONT_TLS], "no setting for TLS"),
        ([POOL, {"networkPolicy": {"clients": []}}], "networkPolicy.endpointPickers"),
    ],
)
def test_a_wrong_route_is_refused_with_its_cause(values, cause):
    with pytest.raises(RuntimeError, match=cause):
        render("cpu", merged(*values))
