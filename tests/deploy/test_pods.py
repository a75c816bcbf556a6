"""The chart's pods as a running cluster, and what monitoring makes of it."""

import copy
import http.client
import json
import re
import signal
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import yaml
from chart import CHART, ROOT, of_kind, selects, workloads
from network import SERVICE_IP
from pod import MACHINE


def ask(connection, key, seed):
    body = {
        "messages": [{"role": "user", "content": f"{seed} rivers of Europe:"}],
        "seed": seed,
        "max_tokens": 24,
    }
    connection.request(
        "POST",
        "/v1/chat/completions",
        json.dumps(body),
        {"authorization": f"Bearer {key}"},
    )
    response = connection.getresponse()
    return response.status, json.load(response)


def connect():
    return http.client.HTTPConnection(SERVICE_IP, 8000, timeout=120)


def scrape(release):
    """The metrics of each pod that a PodMonitor selects, fetched as that says."""

    def secret(source):
        return release.machine.secret(source["name"])[source["key"]]

    for monitor in of_kind(release.machine.rendered, "PodMonitor").values():
        [endpoint] = monitor["spec"]["podMetricsEndpoints"]
        for pod in (
            pod
            for pod in release.serving
            if selects(monitor["spec"]["selector"], pod.labels)
        ):
            connection, headers = http.client.HTTPConnection("pod"), {}
            connection.sock = socket.create_connection(
                (pod.address, pod.port(endpoint["port"])), 60
            )
            if tls := endpoint.get("tlsConfig"):
                context = ssl.create_default_context(cadata=secret(tls["ca"]["secret"]))
                (pod.folder / "scraper.pem").write_text(
                    secret(tls["cert"]["secret"]) + secret(tls["keySecret"])
                )
                context.load_cert_chain(pod.folder / "scraper.pem")
                connection.sock = context.wrap_socket(
                    connection.sock, server_hostname=tls["serverName"]
                )
            if authorization := endpoint.get("authorization"):
                headers["authorization"] = (
                    f"Bearer {secret(authorization['credentials'])}"
                )
            connection.request("GET", "/metrics", headers=headers)
            response = connection.getresponse()
            assert response.status == 200
            yield response.read().decode()


def test_they_answer_only_with_a_key_and_claim_from_one_machine(release):
    assert ask(connect(), "wrong", 1)[0] == 401
    status, answer = ask(connect(), release.key("client-key"), 1)
    assert (
        status == 200
        and answer["model"] == "smol"
        and answer["usage"]["prompt_tokens"] < 10
    ), answer
    nodes = json.loads(release.tandem("status", "--json"))["nodes"]
    assert [node["device_id"] for node in nodes] == [f"{MACHINE}/cpu"] * 2
    assert all(node["totals"]["kv_bytes"] for node in nodes)
    for pod in (pod for pod in release.serving if "etcd" not in pod.name):
        assert all("message" in json.loads(line) for line in pod.log().splitlines())


def test_the_load_test_runs(release):
    job = release.launch(
        "loadtest", workloads(release.machine.rendered)["tandem-loadtest-1"]
    )
    assert job.process.wait(180) == 0, job.log()
    [result] = (job.folder / "results").glob("*.json")
    assert json.loads(result.read_text())["runs"][0]["figures"]["succeeded"] == 3


def test_promtool_accepts_the_metrics_and_all_that_is_asked_of_them_exists(release):
    pages = list(scrape(release))
    assert len(pages) == 4
    for page in pages:
        done = subprocess.run(
            ["promtool", "check", "metrics"],
            input=page,
            capture_output=True,
            text=True,
            check=False,
        )
        # Its only advice is against the colon that vLLM's names have.
        advice = {
            re.sub(r"^vllm:\w+ ", "vllm ", line) for line in done.stderr.splitlines()
        }
        assert (done.returncode, advice) in [
            (0, set()),
            (3, {"vllm metric names should not contain ':'"}),
        ]
    labels = {}
    for name, pairs in re.findall(r"^([\w:]+)(\{.*\})? ", "".join(pages), re.MULTILINE):
        labels.setdefault(name, {"namespace"}).update(re.findall(r'(\w+)="', pairs))

    dashboard = json.loads((CHART / "files/dashboard.json").read_text())
    queries = [
        target["expr"]
        for panel in dashboard["panels"]
        for target in panel.get("targets", [])
    ]
    queries += [
        variable["query"]
        for variable in dashboard["templating"]["list"]
        if variable["type"] == "query"
    ]
    queries += [
        rule["expr"]
        for rule in yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][
            0
        ]["rules"]
    ]
    queries += re.findall(
        r"metric: \{name: (\w+)", (CHART / "templates/_workload.tpl").read_text()
    )
    for query in queries:
        selectors = re.findall(
            r"\b((?:tandem_|vllm:|gen_ai_server_)\w+)(\{[^}]*\})?", query
        )
        assert selectors, query
        for name, matchers in selectors:
            assert set(re.findall(r"(\w+)[=!]", matchers)) <= labels[name], query
    manual = (ROOT / "docs/telemetry.md").read_text()
    assert [
        name
        for name in re.findall(r"# TYPE (\S+)", "".join(pages))
        if f"`{name}`" not in manual
    ] == []


def test_no_request_fails_while_each_pod_is_replaced(release):
    key, done = release.key("client-key"), threading.Event()
    want = [ask(connect(), key, seed)[1]["choices"][0]["message"] for seed in range(4)]
    release.tandem(
        "policy", "set", "cluster", "0.25", f"--admin-key={release.key('admin-key')}"
    )

    def keep_asking():
        """Over HTTP, on a connection that is kept for as long as the server allows, and with no second try."""
        connection, count = connect(), 0
        while not done.is_set():
            status, answer = ask(connection, key, count % 4)
            assert status == 200, answer
            assert answer["choices"][0]["message"] == want[count % 4]
            count += 1
        return count

    endless = copy.deepcopy(workloads(release.machine.rendered)["tandem-loadtest-1"])
    args = endless["spec"]["template"]["spec"]["containers"][0]["args"]
    args[args.index("--requests=3")] = "--requests=100000"
    over_grpc, old = release.launch("loadtest", endless), list(release.serving)
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking) for _ in range(3)]
        try:
            statuses = {pod.name: release.replace(pod) for pod in old}
        finally:
            done.set()
        counts = [client.result() for client in clients]
    over_grpc.signal(signal.SIGINT)
    over_grpc.process.wait(60)
    [result] = (over_grpc.folder / "results").glob("*.json")
    figures = json.loads(result.read_text())["runs"][0]["figures"]
    print(
        f"{len(old)} pods were replaced under {sum(counts)} HTTP and {figures['succeeded']} gRPC requests"
    )
    assert len(old) == 7 and min(*counts, figures["succeeded"]) > len(old)
    assert set(figures["failures"]) <= {"interrupted"}, over_grpc.log()
    assert not any(status for name, status in statuses.items() if "etcd" not in name), (
        statuses
    )
    nodes = json.loads(release.tandem("status", "--json"))["nodes"]
    assert [node["claimed"]["draft_time_share"] for node in nodes] == [0.25] * 2
