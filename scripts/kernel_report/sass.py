"""Finds the loops in a listing from nvdisasm, and counts what they do."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass

INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(@!?\w+\s+)?([\w.]+)\s*(.*?)\s*;")
LABEL = re.compile(r"\.L_\w+")
REGISTER = re.compile(r"R(\d+)(?:\.reuse)?")
PREDICATE = re.compile(r"!?U?P[T\d]")

# Each takes four registers of 16-bit values as operand a.
MATRIX = ("HMMA.16816", "HGMMA")
ASYNCHRONOUS_LOADS = ("LDGSTS", "UBLKCP", "UTMALDG")


@dataclass(frozen=True)
class Instruction:
    guard: str
    # With its modifiers, such as LDS.128.
    mnemonic: str
    operands: tuple[str, ...]

    @property
    def opcode(self) -> str:
        return self.mnemonic.partition(".")[0]

    @property
    def is_matrix(self) -> bool:
        return self.opcode.endswith("MMA")

    def written(self) -> range:
        """The numbers of the registers that it writes."""
        operands = list(self.operands)
        if self.opcode in ("LOP3", "SHFL") and PREDICATE.fullmatch(operands[0]):
            del operands[0]
        first = register(operands[0]) if operands else None
        if first is None or self.opcode in ("BAR", "NANOSLEEP", "WARPSYNC"):
            return range(0)
        modifiers = self.mnemonic.split(".")[1:]
        if self.opcode == "LDSM":
            return range(first, first + {"2": 2, "4": 4}.get(modifiers[-1], 1))
        widths = ({"64": 2, "WIDE": 2, "128": 4}.get(word, 1) for word in modifiers)
        return range(first, first + max(widths, default=1))

    def operand_a(self) -> range:
        """The numbers of the registers in which a matrix instruction has it."""
        first = register(self.operands[1])
        return range(0) if first is None else range(first, first + 4)

    def moved(self) -> str | None:
        """What it copies, if that is all it does."""
        if self.mnemonic == "MOV" or self.mnemonic.startswith("IMAD.MOV"):
            return self.operands[-1]
        return None


def register(operand: str) -> int | None:
    match = REGISTER.fullmatch(operand)
    return int(match[1]) if match else None


@dataclass(frozen=True)
class Loop:
    """Every instruction on a way round the loop, in the order of their addresses."""

    instructions: tuple[Instruction, ...]

    def opcodes(self) -> Counter[str]:
        return Counter(instruction.opcode for instruction in self.instructions)

    def overwrites_an_operand_in_flight(self) -> bool:
        """Whether it writes operand a of an HGMMA that has not been waited for."""
        # The registers of each committed group, and last those of the open one.
        groups: list[set[int]] = [set()]
        for instruction in 2 * self.instructions:
            if instruction.opcode == "HGMMA":
                groups[-1].update(instruction.operand_a())
                if "gsb0" in instruction.operands:
                    groups.append(set())
            elif instruction.mnemonic.startswith("WARPGROUP.DEPBAR"):
                pending = int(instruction.operands[1], 16)
                groups = groups[-1 - pending :]
            elif any(group.intersection(instruction.written()) for group in groups):
                return True
        return False

    def shares_an_operand(self) -> bool:
        """Whether two HGMMAs take operand a from a register with no write between them.

        No kernel does so on purpose. It means that one of two values has been lost.
        """
        readers: dict[int, int] = {}
        for index, instruction in 2 * list(enumerate(self.instructions)):
            if instruction.opcode == "HGMMA":
                for number in instruction.operand_a():
                    if readers.setdefault(number, index) != index:
                        return True
            for number in instruction.written():
                readers.pop(number, None)
        return False

    def weights(self) -> int:
        """The new values of operand a that a thread multiplies in one iteration.

        A value counts once, however many instructions use it and whichever registers
        it is copied to. One that is the same in every iteration does not count, nor
        does one that the tensor cores read from shared memory.
        """
        values: dict[int, int | str] = {}
        new_values = itertools.count()
        multiplied: set[int | str] = set()

        def value_in(number: int) -> int | str:
            return values.get(number, f"R{number}")

        def iterate() -> None:
            for instruction in self.instructions:
                if instruction.mnemonic.startswith(MATRIX):
                    multiplied.update(map(value_in, instruction.operand_a()))
                moved = instruction.moved()
                for number in instruction.written():
                    if moved is None:
                        values[number] = next(new_values)
                    else:
                        source = register(moved)
                        values[number] = moved if source is None else value_in(source)

        # An operand may be prepared an iteration or two before its use.
        for _ in range(3):
            iterate()
        before = len(multiplied)
        iterate()
        return 2 * (len(multiplied) - before)


class Listing:
    """One kernel's instructions and control flow, from `nvdisasm --print-code`."""

    def __init__(self, text: str) -> None:
        self.instructions: list[Instruction] = []
        self.labels: dict[str, int] = {}
        for line in text.splitlines():
            if label := LABEL.fullmatch(line.strip().removesuffix(":")):
                self.labels[label[0]] = len(self.instructions)
            elif match := INSTRUCTION.match(line):
                guard = (match[1] or "").strip()
                operands = tuple(match[3].split(", ")) if match[3] else ()
                self.instructions.append(Instruction(guard, match[2], operands))
        if not self.instructions:
            raise ValueError("the listing has no instructions")
        self.loops = self.find_loops()

    def successors(self, index: int) -> list[int]:
        instruction = self.instructions[index]
        following = [index + 1] if index + 1 < len(self.instructions) else []
        names = LABEL.findall(" ".join(instruction.operands))
        # For sm_80 the compiler leaves some loops by a call to a label, which never returns.
        is_jump = instruction.opcode == "CALL" and names
        if instruction.opcode not in ("BRA", "BRX", "EXIT", "RET") and not is_jump:
            return following
        # Only a warp that has diverged takes this, to a second copy of the code.
        if instruction.mnemonic.startswith("BRA.DIV"):
            return following
        is_conditional = (
            instruction.guard != ""
            or instruction.mnemonic.startswith("BRA.CONV")
            or any(map(PREDICATE.fullmatch, instruction.operands))
        )
        targets = [self.labels[name] for name in names]
        return targets + following if is_conditional else targets

    def find_loops(self) -> list[frozenset[int]]:
        """The natural loops: for each target of a back edge, what leads to that edge."""
        predecessors: dict[int, list[int]] = {0: []}
        latches: dict[int, list[int]] = {}
        # A search in depth. An edge to an instruction on its path is a back edge.
        path = {0: iter(self.successors(0))}
        while path:
            index = next(reversed(path))
            successor = next(path[index], None)
            if successor is None:
                del path[index]
                continue
            if successor in path:
                latches.setdefault(successor, []).append(index)
            elif successor not in predecessors:
                path[successor] = iter(self.successors(successor))
            predecessors.setdefault(successor, []).append(index)

        loops = []
        for header, pending in latches.items():
            body = {header}
            while pending:
                index = pending.pop()
                if index not in body:
                    body.add(index)
                    pending.extend(predecessors[index])
            loops.append(frozenset(body))
        return loops

    def inner_loops(self) -> list[Loop]:
        """The innermost loops that hold matrix instructions."""
        instructions = self.instructions
        matrix = {i for i, one in enumerate(instructions) if one.is_matrix}
        holders = [body for body in self.loops if body & matrix]
        return [
            Loop(tuple(instructions[index] for index in sorted(body)))
            for body in sorted(holders, key=min)
            if not any(other < body for other in holders)
        ]

    def asynchronous_loads(self) -> list[str]:
        """The kinds that some loop has. It may be the loop of a producer warp."""
        opcodes = {self.instructions[i].opcode for body in self.loops for i in body}
        return [opcode for opcode in ASYNCHRONOUS_LOADS if opcode in opcodes]
