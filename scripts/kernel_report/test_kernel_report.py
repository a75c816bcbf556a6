"""The analysis on inner loops of Tandem's kernels, and each limit on one that misses it."""

import dataclasses
import unittest
from pathlib import Path

from kernel import Kernel, local_bytes
from limits import misses
from sass import Listing


def text_of(name: str) -> str:
    return (Path(__file__).parent / "listings" / f"{name}.sass").read_text()


# A warp has 4 tiles and 4 row tiles, and an iteration multiplies two operands a of each tile.
MMA = text_of("mma_bf16")
# 2 tiles and 2 row tiles. That kernel's loads are in the loop around this one.
MMA_WITHOUT_LOADS = text_of("mma_without_loads")
# One tile, and 8 operands. Its wait for an mbarrier spins after the kernel's end.
WGMMA_INT4 = text_of("wgmma_int4")

GEMM = Kernel(
    architecture="sm_80",
    name="gemm",
    role="gemm",
    format="int4",
    rows=8,
    threads=128,
    shared_bytes=72 << 10,
    stages=6,
    stage_bytes=12 << 10,
    registers=120,
    local_bytes=0,
    listing=Listing(MMA),
)


def gemm(text: str = MMA, **changes) -> Kernel:
    return dataclasses.replace(GEMM, listing=Listing(text), **changes)


def lines(*instructions: str) -> str:
    return "".join(
        f"{line}\n" if line.endswith(":") else f"/*0000*/ {line} ;\n"
        for line in instructions
    )


def counts(text: str) -> list[tuple[int, int]]:
    loops = Listing(text).inner_loops()
    return [(len(loop.instructions), loop.weights()) for loop in loops]


def missed(*kernels: Kernel) -> list[str]:
    return [miss for _, miss in misses(list(kernels))]


def around(text: str, *instructions: str) -> str:
    """Makes the one way out of a listing's loop lead to more instructions and back."""
    body = text[: text.rindex("/*")]
    return (
        lines(".L_outer:", "NOP")
        + body
        + lines(*instructions, "@P0 BRA `(.L_outer)", "EXIT")
    )


class Loops(unittest.TestCase):
    def test_an_operand_counts_once_for_all_row_tiles(self):
        (loop,) = Listing(MMA).inner_loops()
        self.assertEqual(loop.opcodes()["HMMA"], 4 * 4 * 2)
        self.assertEqual(counts(MMA), [(107, 4 * 2 * 8)])
        self.assertEqual(counts(MMA_WITHOUT_LOADS), [(31, 2 * 2 * 8)])

    def test_a_wait_that_is_out_of_line_belongs_to_the_loop(self):
        self.assertEqual(counts(WGMMA_INT4), [(293, 8 * 8)])

    def test_only_the_innermost_loop_counts_but_any_loop_may_load(self):
        nested = around(MMA_WITHOUT_LOADS, "LDGSTS.E.128 [R1], [R2.64]")
        self.assertEqual(counts(nested), counts(MMA_WITHOUT_LOADS))
        self.assertEqual(Listing(nested).asynchronous_loads(), ["LDGSTS"])

    def test_a_producer_warps_loop_may_load(self):
        producer = [
            ".L_producer:",
            "UBLKCP.S.G [UR4], [UR6], UR8",
            "BRA `(.L_producer)",
        ]
        text = lines("@P0 BRA `(.L_producer)") + MMA_WITHOUT_LOADS + lines(*producer)
        self.assertEqual(missed(gemm(text)), [])

    def test_a_call_to_a_label_is_a_jump(self):
        text = lines("@P1 CALL.REL.NOINC `(.L_on)", "EXIT", ".L_on:") + MMA
        self.assertEqual(counts(text), counts(MMA))

    def test_the_copy_for_diverged_warps_is_not_in_the_loop(self):
        loop = [".L_0:", "BRA.DIV UR4, `(.L_2)", "LDS.128 R4, [R0]", ".L_1:"]
        loop += ["HMMA.16816.F32 R8, R4, R2, R8", "@P0 BRA `(.L_0)", "EXIT"]
        diverged = [".L_2:", "LDS.128 R4, [R0]", "BRA `(.L_1)"]
        self.assertEqual(counts(lines(*loop, *diverged)), [(4, 8)])

    def test_copies_and_constants_are_no_new_weights(self):
        loaded = ["LDS.128 R4, [R0]", "HMMA.16816.F32 R20, R4, R2, R20"]
        copied = [f"IMAD.MOV.U32 R{8 + i}, RZ, RZ, R{4 + i}" for i in range(4)]
        constant = [f"MOV R{12 + i}, 0x3f803f80" for i in range(4)]
        used = [f"HMMA.16816.F32 R20, R{a}.reuse, R2, R20" for a in (8, 12, 16)]
        text = lines(".L_0:", *loaded, *copied, *constant, *used, "@P0 BRA `(.L_0)")
        self.assertEqual(counts(text), [(14, 8)])

    def test_text_that_is_no_listing_is_refused(self):
        self.assertRaises(ValueError, Listing, "nvdisasm fatal: not an ELF file")


class Limits(unittest.TestCase):
    def test_a_kernel_within_all_limits_passes(self):
        self.assertEqual(missed(GEMM), [])

    def test_int4_may_take_two_instructions_a_weight_and_no_more(self):
        def padded(count: int) -> Kernel:
            return gemm(MMA.replace(":\n", ":\n" + lines(*["NOP"] * count), 1))

        self.assertEqual(missed(padded(128 - 107)), [])
        self.assertEqual(
            missed(padded(129 - 107)), ["2.02 instructions for a weight, more than 2"]
        )

    def test_a_block_of_many_rows_is_not_charged_for_its_rows(self):
        def padded(opcode: str) -> Kernel:
            text = MMA.replace(":\n", ":\n" + lines(*[opcode] * 100), 1)
            return gemm(text, rows=64)

        self.assertEqual(missed(padded("LDSM.16.M88.4 R200, [R0]")), [])
        self.assertEqual(len(missed(padded("NOP"))), 1)

    def test_only_int4_has_that_limit(self):
        self.assertEqual(
            missed(gemm(WGMMA_INT4, role="grouped_gemm")),
            ["4.58 instructions for a weight, more than 2"],
        )
        self.assertEqual(missed(gemm(WGMMA_INT4, format="int8")), [])

    def test_int4_weights_that_cannot_be_counted_fail(self):
        multiply = "HGMMA.64x32x16.F32.BF16 R24, gdesc[UR4], R24"
        text = lines(".L_0:", "UTMALDG.2D [UR8], [UR6]", multiply, "@P0 BRA `(.L_0)")
        self.assertEqual(
            missed(gemm(text)), ["its inner loop takes no new operand a from registers"]
        )

    def test_an_asynchronous_load_before_the_loop_is_not_enough(self):
        text = lines("LDGSTS.E.128 [R1], [R2.64]") + MMA_WITHOUT_LOADS
        for role in ("gemm", "grouped_gemm", "attention"):
            self.assertEqual(
                missed(gemm(text, role=role)),
                ["no loop of it has an asynchronous load"],
            )

    def test_an_operand_of_hgmma_may_be_neither_overwritten_early_nor_lost(self):
        def faults(*body: str) -> list[str]:
            text = lines(".L_0:", "UTMALDG.2D [UR8], [UR6]", *body, "@P0 BRA `(.L_0)")
            return missed(gemm(text, format="bf16"))

        def write(a: int) -> str:
            return f"LDS.128 R{a}, [R0]"

        def multiply(a: int) -> str:
            return f"HGMMA.64x32x16.F32.BF16 R24, R{a}, gdesc[UR4], R24, gsb0"

        one_left = "WARPGROUP.DEPBAR.LE gsb0, 0x1"
        none_left = "WARPGROUP.DEPBAR.LE gsb0, 0x0"
        self.assertEqual(
            faults(write(4), multiply(4), one_left, write(8), multiply(8), one_left), []
        )
        self.assertEqual(
            faults(write(4), multiply(4), one_left),
            ["it writes operand a of an HGMMA that is in flight"],
        )
        self.assertEqual(
            faults(multiply(4), none_left, write(8), multiply(8), none_left), []
        )
        self.assertEqual(
            faults(multiply(4), none_left, write(4), multiply(4), none_left),
            ["two HGMMAs take the same operand a"],
        )

    def test_hoppers_gemm_of_the_most_rows_needs_hgmma(self):
        hopper = {"architecture": "sm_90a", "format": "bf16"}
        mma = gemm(rows=64, **hopper)
        self.assertEqual(missed(mma, gemm(WGMMA_INT4, rows=128, **hopper)), [])
        self.assertEqual(
            missed(mma, gemm(WGMMA_INT4, rows=32, **hopper)),
            ["the large GEMM has no HGMMA in its inner loop"],
        )

    def test_a_spill_fails_also_in_a_function_that_the_kernel_calls(self):
        usage = "REG:64 STACK:{} SHARED:1024 LOCAL:0 CONSTANT[0]:768"
        log = "0 bytes stack frame, {0} bytes spill stores, {0} bytes spill loads\n"
        self.assertEqual(local_bytes(usage.format(0), log.format(0)), 0)
        self.assertEqual(local_bytes(usage.format(16), log.format(0)), 16)
        self.assertEqual(local_bytes(usage.format(0), log.format(0) + log.format(4)), 4)
        self.assertRaises(ValueError, local_bytes, "", log.format(0))
        self.assertEqual(
            missed(gemm(local_bytes=4)), ["it spills: 4 bytes of local memory"]
        )

    def test_a_role_has_to_fit_the_code(self):
        self.assertEqual(
            missed(gemm(role="other")),
            ["it loops over matrix instructions, so its Program needs a Role"],
        )
        text = lines(".L_0:", "LDGSTS.E [R1], [R2.64]", "@P0 BRA `(.L_0)")
        self.assertEqual(
            missed(gemm(text)), ["it has no loop with matrix instructions"]
        )

    def test_the_scarcest_resource_limits_the_blocks(self):
        self.assertEqual(GEMM.resident_blocks(), 2)
        self.assertEqual(GEMM.bytes_in_flight(), 2 * 5 * (12 << 10))
        self.assertEqual(gemm(architecture="sm_90a").resident_blocks(), 3)
        self.assertEqual(gemm(shared_bytes=0).occupancy(), 16 / 64)
        self.assertEqual(gemm(shared_bytes=0, registers=16).occupancy(), 1)
        self.assertEqual(
            missed(gemm(threads=1024)), ["no block of it fits a multiprocessor"]
        )
