"""A compiled kernel: what its program declares, and what NVIDIA's tools find in it."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from sass import Listing

# For one multiprocessor, as the CUDA programming guide and cuda_occupancy.h give them.
SHARED_BYTES = {"sm_80": 164 << 10, "sm_90a": 228 << 10, "sm_100": 228 << 10}
WARPS = 64
BLOCKS = 32
SCHEDULERS = 4
SCHEDULER_REGISTERS = 16384
# A warp's registers and a block's shared memory come in these units.
REGISTER_UNIT = 256
SHARED_UNIT = 128
# What the driver keeps of each block's shared memory.
RESERVED_SHARED_BYTES = 1024


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


@dataclass(frozen=True)
class Kernel:
    architecture: str
    name: str
    role: str
    format: str
    rows: int
    threads: int
    shared_bytes: int
    stages: int
    stage_bytes: int
    registers: int
    # Spills, and arrays that did not fit in registers.
    local_bytes: int
    listing: Listing

    @property
    def streams(self) -> bool:
        """Whether it reads weights or KV."""
        return self.role in ("gemm", "grouped_gemm", "attention")

    @property
    def warps(self) -> int:
        return round_up(self.threads, 32) // 32

    def resident_blocks(self) -> int:
        warp_registers = round_up(32 * self.registers, REGISTER_UNIT)
        warps = min(WARPS, SCHEDULERS * (SCHEDULER_REGISTERS // warp_registers))
        shared = round_up(self.shared_bytes + RESERVED_SHARED_BYTES, SHARED_UNIT)
        by_shared_memory = SHARED_BYTES[self.architecture] // shared
        return min(BLOCKS, warps // self.warps, by_shared_memory)

    def occupancy(self) -> float:
        return self.resident_blocks() * self.warps / WARPS

    def bytes_in_flight(self) -> int:
        """For a multiprocessor that is full of its blocks."""
        return self.resident_blocks() * max(self.stages - 1, 0) * self.stage_bytes


def number_in(text: str, pattern: str) -> int:
    """The largest that matches, since each function of a kernel has its own."""
    numbers = re.findall(pattern, text)
    if not numbers:
        raise ValueError(f"nothing matches {pattern} in:\n{text}")
    return max(map(int, numbers))


def local_bytes(usage: str, log: str) -> int:
    """From the output of `cuobjdump --dump-resource-usage` and the compiler's log."""
    stack = number_in(usage, r"\b(?:STACK|LOCAL):(\d+)")
    return max(stack, number_in(log, r"(\d+) bytes spill"))


def read(folder: Path, line: dict[str, str]) -> Kernel:
    """Reads the kernel on one line of the kernels.tsv that dump_kernels.rs writes.

    It leaves the listing beside the cubin.
    """
    cubin = folder / f"{line['architecture']}-{line['name']}.cubin"
    command = ["cuobjdump", "--dump-resource-usage", str(cubin)]
    usage = subprocess.check_output(command, text=True)
    text = subprocess.check_output(["nvdisasm", "--print-code", cubin], text=True)
    cubin.with_suffix(".sass").write_text(text)
    return Kernel(
        architecture=line["architecture"],
        name=line["name"],
        role=line["role"],
        format=line["format"],
        rows=int(line["rows"]),
        threads=int(line["threads"]),
        shared_bytes=int(line["shared_bytes"]),
        stages=int(line["stages"]),
        stage_bytes=int(line["stage_bytes"]),
        registers=number_in(usage, r"\bREG:(\d+)"),
        local_bytes=local_bytes(usage, cubin.with_suffix(".log").read_text()),
        listing=Listing(text),
    )
