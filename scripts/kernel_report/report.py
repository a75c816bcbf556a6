"""Prints what the hot kernels' machine code uses and does, and fails on a missed limit.

Its argument is a folder from kernels/examples/dump_kernels.rs.
"""

import argparse
import csv
import functools
import os
import sys
import textwrap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernel import Kernel, read
from limits import counted, misses


def describe(kernel: Kernel) -> Iterator[str]:
    yield f"{kernel.architecture} {kernel.name} {kernel.format}".strip()
    yield (
        f"  {kernel.threads} threads, {kernel.registers} registers,"
        f" {kernel.local_bytes} bytes spilled, {kernel.shared_bytes / 1024:.1f} KiB shared;"
        f" {kernel.resident_blocks()} blocks an SM, occupancy {kernel.occupancy():.0%}"
    )
    if kernel.streams:
        loads = ", ".join(kernel.listing.asynchronous_loads()) or "no asynchronous load"
        in_flight = kernel.bytes_in_flight() / 1024
        yield f"  {kernel.stages} stages, {in_flight:.0f} KiB in flight an SM, by {loads}"
    for loop in kernel.listing.inner_loops():
        count = len(loop.instructions)
        weights = loop.weights() if kernel.format else 0
        each = f" for {weights} weights, {count / weights:.2f} each" if weights else ""
        if weights and counted(kernel, loop) < count:
            each += (
                f", {counted(kernel, loop) / weights:.2f} without those for its rows"
            )
        yield f"  inner loop: {count} instructions{each}"
        opcodes = " ".join(f"{name}:{n}" for name, n in loop.opcodes().most_common())
        yield textwrap.indent(textwrap.fill(opcodes, 116), "    ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    lines = (folder / "kernels.tsv").read_text().splitlines()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        table = csv.DictReader(lines, delimiter="\t")
        kernels = list(pool.map(functools.partial(read, folder), table))
    hot = [kernel for kernel in kernels if kernel.role != "other"]
    for kernel in hot:
        print(*describe(kernel), sep="\n")
    missed = list(misses(kernels))
    print(f"\n{len(hot)} hot kernels, {len(missed)} limits missed")
    for kernel, miss in missed:
        print(f"  {kernel.architecture} {kernel.name}: {miss}")
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
