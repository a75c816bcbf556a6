"""A rendered release whose pods run on this machine, and are replaced as their controllers would do it."""

import os
import shutil
import signal
import time
from pathlib import Path

from chart import ROOT, Json, of_kind, run, selects, workloads
from network import SERVICE_IP, Network
from pod import Machine, Pod

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BINARY = ROOT / os.environ.get("TEST_BINARY", "target/debug/tandem")
# How long a Service still sends new connections to a pod that has been told to stop.
SERVICE_LAG = 2


def prepare(folder: Path) -> None:
    """Fills in what the images and the claim `models` would have."""
    (folder / "bin").mkdir()
    unpacked = ROOT / ".tools/root/usr/bin/etcd"
    shutil.copy(
        unpacked if unpacked.exists() else str(shutil.which("etcd")), folder / "bin"
    )
    run("strip", "-o", folder / "bin/tandem", BINARY)
    cached = "hub/models--" + MODEL.replace("/", "--")
    home = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"))
    shutil.copytree(
        home / cached, folder / "models/huggingface" / cached, symlinks=True
    )


class Release:
    def __init__(self, folder: Path, rendered: list[Json]) -> None:
        prepare(folder)
        self.machine = Machine(folder, rendered, Network(folder / "hosts"))
        self.machine.network.name("tandem.shop.svc", SERVICE_IP)
        self.started: list[Pod] = []
        self.serving: list[Pod] = []

    def launch(self, name: str, workload: Json) -> Pod:
        self.started.append(Pod(self.machine, name, workload))
        return self.started[-1]

    def install(self) -> None:
        """Starts all but the Job, etcd last."""
        servers = [
            each
            for each in workloads(self.machine.rendered).values()
            if each["kind"] != "Job"
        ]
        for workload in sorted(servers, key=lambda each: each["kind"]):
            for index in range(workload["spec"]["replicas"]):
                self.serving.append(
                    self.launch(f"{workload['metadata']['name']}-{index}", workload)
                )
        for pod in self.serving:
            pod.wait_until_ready()
        self.update_service()

    def update_service(self) -> None:
        service = of_kind(self.machine.rendered, "Service")["tandem"]["spec"]
        pods = [
            pod
            for pod in self.serving
            if selects({"matchLabels": service["selector"]}, pod.labels)
        ]
        ports = {
            port["port"]: pods[0].port(port["targetPort"]) for port in service["ports"]
        }
        self.machine.network.balance(ports, [pod.address for pod in pods])

    def stop(self, pod: Pod) -> int:
        pod.signal(signal.SIGTERM)
        self.serving.remove(pod)
        time.sleep(SERVICE_LAG)
        self.update_service()
        return pod.process.wait(pod.spec.get("terminationGracePeriodSeconds", 30))

    def replace(self, old: Pod) -> int:
        """Returns the old pod's exit status."""
        spec = old.workload["spec"]
        surges = spec.get("strategy", {}).get("rollingUpdate", {}).get("maxSurge")
        status = None if surges else self.stop(old)
        new = self.launch(old.name + ("-new" if surges else ""), old.workload)
        new.wait_until_ready()
        self.serving.append(new)
        self.update_service()
        time.sleep(spec["minReadySeconds"])
        return self.stop(old) if status is None else status

    def key(self, name: str) -> str:
        return self.machine.secret("tandem-keys")[name]

    def tandem(self, *args: str) -> str:
        return run(
            BINARY,
            *args,
            f"--router={SERVICE_IP}:50051",
            f"--api-key={self.key('client-key')}",
        )

    def close(self) -> None:
        for pod in self.started:
            pod.signal(signal.SIGKILL)
            pod.process.wait()
        self.machine.network.close()
