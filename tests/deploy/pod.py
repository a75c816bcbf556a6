"""Runs a rendered pod as a local process: with its command, variables, mounts, user and probes, as the first
process of its own namespaces, on a read-only root."""

import base64
import http.client
import os
import re
import socket
import ssl
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from chart import Json, of_kind
from network import Network
from waiting import until

MACHINE = "machine-1"


@dataclass
class Machine:
    """What its pods share. `folder` has `bin`, which stands for the images, and a folder for each claim."""

    folder: Path
    rendered: list[Json]
    network: Network

    def secret(self, name: str) -> dict[str, str]:
        data = of_kind(self.rendered, "Secret")[name]["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}


def expand(text: str, variables: dict[str, str]) -> str:
    return re.sub(
        r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text
    )


class Pod:
    def __init__(self, machine: Machine, name: str, workload: Json) -> None:
        self.machine, self.name, self.workload = machine, name, workload
        self.spec = workload["spec"]["template"]["spec"]
        self.labels = workload["spec"]["template"]["metadata"]["labels"]
        [self.container] = self.spec["containers"]
        self.address, enter = machine.network.attach()
        self.folder = machine.folder / f"{name}@{self.address}"
        self.folder.mkdir()
        if service := workload["spec"].get("serviceName"):
            machine.network.name(
                f"{name}.{service}.{workload['metadata']['namespace']}.svc",
                self.address,
            )
        variables = self.variables()
        command = [
            expand(word, variables)
            for word in self.container["command"] + self.container["args"]
        ]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*enter, *self.sandbox(variables), *command], stdout=log, stderr=log
            )

    def variables(self) -> dict[str, str]:
        fields = {
            "status.podIP": self.address,
            "metadata.name": self.name,
            "spec.nodeName": MACHINE,
        }
        variables: dict[str, str] = {}
        for secret in self.container.get("envFrom", []):
            variables |= self.machine.secret(secret["secretRef"]["name"])
        for variable in self.container.get("env", []):
            match variable:
                case {"value": value}:
                    variables[variable["name"]] = expand(value, variables)
                case {"valueFrom": {"fieldRef": {"fieldPath": field}}}:
                    variables[variable["name"]] = fields[field]
                case _:
                    source = variable["valueFrom"]["secretKeyRef"]
                    variables[variable["name"]] = self.machine.secret(source["name"])[
                        source["key"]
                    ]
        return variables

    def volume(self, name: str) -> list[str]:
        """How to mount it, and from where. The pod reads it only through its fsGroup."""
        source: Json = next(
            (each for each in self.spec.get("volumes", []) if each["name"] == name), {}
        )
        folder, files, mode = self.folder / name, None, 0o644
        match source:
            case {"secret": secret}:
                files, mode = (
                    self.machine.secret(secret["secretName"]),
                    secret.get("defaultMode", mode),
                )
            case {"configMap": {"name": config}}:
                files = of_kind(self.machine.rendered, "ConfigMap")[config]["data"]
            case {"persistentVolumeClaim": {"claimName": claim}}:
                folder = self.machine.folder / claim
            case {"emptyDir": _}:
                pass
            case _:
                [template] = self.workload["spec"]["volumeClaimTemplates"]
                folder = (
                    self.machine.folder / f"{template['metadata']['name']}-{self.name}"
                )
        folder.mkdir(exist_ok=True)
        folder.chmod(0o2770)
        for key, text in (files or {}).items():
            (folder / key).write_text(text)
            (folder / key).chmod(mode)
        for path in [folder, *folder.rglob("*")]:
            os.chown(
                path, -1, self.spec["securityContext"]["fsGroup"], follow_symlinks=False
            )
        return ["--bind" if files is None else "--ro-bind", str(folder)]

    def sandbox(self, variables: dict[str, str]) -> list[str]:
        words = [
            "bwrap",
            "--unshare-pid",
            "--as-pid-1",
            "--unshare-uts",
            "--hostname",
            self.name,
            "--clearenv",
        ]
        words += [
            "--proc",
            "/proc",
            "--dev",
            "/dev",
            "--dir",
            "/etc",
            "--dir",
            "/etc/tandem",
        ]
        for path in ("/usr", "/lib", "/lib64", "/etc/ssl"):
            words += ["--ro-bind-try", path, path]
        words += ["--ro-bind", str(self.machine.folder / "bin"), "/usr/local/bin"]
        words += ["--ro-bind", str(self.machine.network.hosts_file), "/etc/hosts"]
        for mount in self.container["volumeMounts"]:
            words += [*self.volume(mount["name"]), mount["mountPath"]]
        for name, value in variables.items():
            words += ["--setenv", name, value]
        if self.container["securityContext"]["readOnlyRootFilesystem"]:
            words += ["--remount-ro", "/"]
        user = self.spec["securityContext"]
        words += [
            "--chdir",
            self.container.get("workingDir", "/"),
            "/usr/bin/setpriv",
            "--bounding-set=-all",
        ]
        return [
            *words,
            f"--reuid={user['runAsUser']}",
            f"--regid={user['runAsGroup']}",
            f"--groups={user['fsGroup']}",
        ]

    def log(self) -> str:
        return (self.folder / "log").read_text()

    def port(self, name: str) -> int:
        return int(
            next(
                port["containerPort"]
                for port in self.container["ports"]
                if port["name"] == name
            )
        )

    def passes(self, kind: str) -> bool:
        """Tries its startup, readiness or liveness probe once."""
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.name} has ended:\n{self.log()}")
        probe = self.container[f"{kind}Probe"]
        action, seconds = (
            probe.get("httpGet") or probe["tcpSocket"],
            probe.get("timeoutSeconds", 1),
        )
        port = self.port(action["port"])
        try:
            if "path" not in action:
                socket.create_connection((self.address, port), seconds).close()
                return True
            connection = http.client.HTTPConnection(self.address, port, seconds)
            if action.get("scheme") == "HTTPS":
                # A kubelet checks no certificate, and shows none.
                context = ssl.create_default_context()
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
                connection = http.client.HTTPSConnection(
                    self.address, port, timeout=seconds, context=context
                )
            connection.request("GET", action["path"])
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False

    def wait_until_ready(self) -> None:
        for kind in ("startup", "readiness", "liveness"):
            try:
                until(
                    f"{self.name} passes its {kind} probe", partial(self.passes, kind)
                )
            except TimeoutError as error:
                raise TimeoutError(f"{error}:\n{self.log()[-4000:]}") from None

    def signal(self, number: int) -> None:
        if self.process.poll() is None:
            for child in (
                Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
                .read_text()
                .split()
            ):
                os.kill(int(child), number)
