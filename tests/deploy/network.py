"""A pod network within this process's own network namespace: a bridge, names, and Services by address translation."""

import socket
import subprocess
from pathlib import Path

from chart import run
from waiting import until

SERVICE_IP = "10.96.0.10"


def require_own_namespace() -> None:
    if {name for _, name in socket.if_nameindex()} - {"lo", "pods", "sit0", "tunl0"}:
        raise RuntimeError(
            "these tests need a network namespace of their own; run `make test-deploy`"
        )
    run("ip", "link", "set", "lo", "up")


class Network:
    def __init__(self, hosts_file: Path) -> None:
        self.hosts_file = hosts_file
        self.names: dict[str, str] = {}
        self.holders: list[subprocess.Popen[bytes]] = []
        self.name("localhost", "127.0.0.1")
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        commands = "link add pods type bridge\naddr add 10.244.0.1/24 dev pods\nlink set pods up\n"
        run("ip", "-batch", "-", given=f"{commands}route add {SERVICE_IP} dev pods\n")

    def name(self, name: str, address: str) -> None:
        self.names[name] = address
        # In place, since the pods have this very file mounted.
        with self.hosts_file.open("r+" if self.hosts_file.exists() else "w") as file:
            file.write("".join(f"{ip:15} {name}\n" for name, ip in self.names.items()))

    def attach(self) -> tuple[str, list[str]]:
        """A new pod's address, and the command that enters its namespace."""
        holder = subprocess.Popen(["unshare", "--net", "sleep", "3600"])
        self.holders.append(holder)
        namespace, number = Path(f"/proc/{holder.pid}/ns/net"), len(self.holders) + 1
        until(
            "it has a namespace",
            lambda: namespace.readlink() != Path("/proc/self/ns/net").readlink(),
        )
        address, enter = f"10.244.0.{number}", ["nsenter", f"--net={namespace}"]
        outside = f"link add pod{number} type veth peer name eth0 netns {holder.pid}\n"
        run(
            "ip", "-batch", "-", given=f"{outside}link set pod{number} master pods up\n"
        )
        inside = f"link set lo up\nlink set eth0 up\naddr add {address}/24 dev eth0\n"
        run(
            *enter,
            "ip",
            "-batch",
            "-",
            given=f"{inside}route add default via 10.244.0.1\n",
        )
        return address, enter

    def balance(self, ports: dict[int, int], addresses: list[str]) -> None:
        """As kube-proxy does, it moves only new connections."""
        choices = ", ".join(
            f"{index}: {address}" for index, address in enumerate(addresses)
        )
        choose = f"numgen inc mod {len(addresses)} map {{ {choices} }}"
        rules = "".join(
            f"ip daddr {SERVICE_IP} tcp dport {port} dnat to {choose} : {target};"
            for port, target in ports.items()
        )
        chains = [
            f"chain {hook} {{ type nat hook {hook} priority -100; {rules} }}"
            for hook in ("output", "prerouting")
        ]
        chains.append(
            "chain back { type nat hook postrouting priority 100; ct status dnat masquerade; }"
        )
        run(
            "nft",
            "-f",
            "-",
            given="flush ruleset\ntable ip service {\n" + "\n".join(chains) + "\n}\n",
        )

    def close(self) -> None:
        for holder in self.holders:
            holder.kill()
            holder.wait()
        run("ip", "link", "del", "pods")
        run("nft", "flush", "ruleset")
        until(
            "the pods' links are gone",
            lambda: not any(n.startswith("pod") for _, n in socket.if_nameindex()),
        )
