"""What the hot kernels' machine code is held to."""

from collections.abc import Iterator

from kernel import Kernel
from sass import Loop

# In an inner loop, for a weight in the default int4 format.
MOST_INSTRUCTIONS = 2
# One matrix instruction takes so many rows.
DECODE_ROWS = 8
# What a block repeats for each further eight rows.
PER_ROW_OPCODES = ("HMMA", "HGMMA", "LDSM", "LDGSTS")


def counted(kernel: Kernel, loop: Loop) -> int:
    """The instructions that the limit counts: all, unless a block has many rows.

    Then it leaves out those that grow with the rows, and the uniform datapath's, which
    make the rows' descriptors for wgmma.
    """
    if kernel.rows <= DECODE_ROWS:
        return len(loop.instructions)
    return sum(
        count
        for opcode, count in loop.opcodes().items()
        if opcode not in PER_ROW_OPCODES and not opcode.startswith("U")
    )


def of_kernel(kernel: Kernel) -> Iterator[str]:
    loops = kernel.listing.inner_loops()
    if kernel.local_bytes > 0:
        yield f"it spills: {kernel.local_bytes} bytes of local memory"
    if kernel.resident_blocks() == 0:
        yield "no block of it fits a multiprocessor"
    if any(loop.overwrites_an_operand_in_flight() for loop in loops):
        yield "it writes operand a of an HGMMA that is in flight"
    if any(loop.shares_an_operand() for loop in loops):
        yield "two HGMMAs take the same operand a"
    if not kernel.streams:
        if loops:
            yield "it loops over matrix instructions, so its Program needs a Role"
        return
    if not loops:
        yield "it has no loop with matrix instructions"
    if not kernel.listing.asynchronous_loads():
        yield "no loop of it has an asynchronous load"
    if kernel.format != "int4":
        return
    for loop in loops:
        weights = loop.weights()
        if weights == 0:
            yield "its inner loop takes no new operand a from registers"
        elif counted(kernel, loop) > MOST_INSTRUCTIONS * weights:
            each = counted(kernel, loop) / weights
            yield f"{each:.2f} instructions for a weight, more than {MOST_INSTRUCTIONS}"


def is_large_gemm(kernel: Kernel, kernels: list[Kernel]) -> bool:
    """Whether no GEMM of its format and architecture takes more rows in a block."""
    kind = (kernel.architecture, kernel.format, "gemm")
    rows = [
        one.rows for one in kernels if (one.architecture, one.format, one.role) == kind
    ]
    return kernel.role == "gemm" and kernel.rows == max(rows)


def misses(kernels: list[Kernel]) -> Iterator[tuple[Kernel, str]]:
    """Each limit that a kernel misses."""
    for kernel in kernels:
        yield from ((kernel, miss) for miss in of_kernel(kernel))
        if kernel.architecture == "sm_90a" and is_large_gemm(kernel, kernels):
            loops = kernel.listing.inner_loops()
            if not any("HGMMA" in loop.opcodes() for loop in loops):
                yield kernel, "the large GEMM has no HGMMA in its inner loop"
