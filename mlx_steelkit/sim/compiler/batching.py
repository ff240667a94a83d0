"""Lets a lane of an unchecked kernel hand over many MMAs for one fiber switch.

A switch costs several times the arithmetic. In optimised code, a GEMM's inner loop is a straight
run of MMAs that share operands and add to each other's results. A lane stores each operand once,
in a slot (runtime/worker.h), and a constant table names the slots of each product. The lanes meet
once, just before anything but an MMA needs a result. A loop's sums stay in their slots.
"""

import itertools
import re
from collections import Counter

from . import accumulators
from .ir import NAME, Function, Module, callee

# As in runtime/worker.h: a slot has a word for each lane.
_SLOTS, _LANES = 256, 32
# The first slots are reused by each batch, and each of the others keeps one loop's sum.
_BATCH_SLOTS = 128

_INSTRUCTION = re.compile(rf"  (?:(%{NAME}) = )?(?:tail )?(\w+)")
_VALUE = re.compile(rf"%{NAME}")
_NUMBERED = re.compile(r"(?<=%)(?=\d)|^(?=\d+:)")
_TERMINATORS = {"br", "switch", "ret", "unreachable"}
_EFFECTS = {"load", "store", "call", "atomicrmw", "cmpxchg", *_TERMINATORS}


def batch_mmas(module: Module) -> None:
    for function in module.functions:
        if any("@__sim_mma(" in text for text in function.body):
            _Batcher(module).rewrite(function)
    module.declare("ptr @__sim_operands()", "i64 @__sim_multiply(ptr, i32)")


def _opcode(text: str) -> str | None:
    instruction = _INSTRUCTION.match(text)
    return instruction[2] if instruction else None


def _locate(name: str, slot: int) -> str:
    return f"  {name} = getelementptr i64, ptr %sim.operands, i32 {slot * _LANES}"


class _Batcher:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.body: list[str] = []
        self.mentions: Counter[str] = Counter()  # of each value, its definition included
        self.homes: dict[str, int] = {}  # the slots of the sums that stay between batches
        self._begin_batch()

    def _begin_batch(self) -> None:
        self.products: list[bytes] = []  # the slots of a, b, c and d
        self.slots: dict[str, int] = {}  # where each operand and result is
        self.slots_used = 0
        self.deferred: dict[str, str] = {}  # defines each result, and what is computed from those

    def rewrite(self, function: Function) -> None:
        # LLVM wants numbered values in order, so they get names before anything moves.
        function.heading = _NUMBERED.sub("n", function.heading)
        body = [_NUMBERED.sub("n", text) for text in function.body]
        self.mentions.update(_VALUE.findall("\n".join([function.heading, *body])))
        blocks = accumulators.split_blocks(body)
        if not any(map(self._may_use_slots, body)):
            self._keep_sums_in_slots(blocks)
        for text in itertools.chain(*blocks.values()):
            self._take(text)
        self.body.insert(1, "  %sim.operands = call ptr @__sim_operands()")
        function.body = self.body

    def _may_use_slots(self, text: str) -> bool:
        """Whether this calls a function that could have MMAs of its own."""
        if _opcode(text) != "call":
            return False
        name = callee(text)
        return name is None or any(name == function.name for function in self.module.functions)

    def _keep_sums_in_slots(self, blocks: accumulators.Blocks) -> None:
        sums = list(accumulators.find(blocks, self.mentions))
        for slot, found in zip(range(_BATCH_SLOTS, _SLOTS), sums, strict=False):
            self.homes.update(dict.fromkeys(found.addends, slot))
            lines, home = blocks[found.entrance], f"%sim.home.{slot}"
            end = next(at for at, text in enumerate(lines) if _opcode(text) in _TERMINATORS)
            lines[end:end] = [_locate(home, slot), f"  store {found.initial}, ptr {home}"]

    def _take(self, text: str) -> None:
        instruction = _INSTRUCTION.match(text)
        result, opcode = instruction.groups() if instruction else (None, None)
        awaited = self.deferred.keys() & _VALUE.findall(text)
        if mma := accumulators.parse_mma(text):
            if not awaited <= self.slots.keys() or self.slots_used + 4 > _BATCH_SLOTS:
                self._meet()
            self._hand_over(*mma)
        elif awaited and result and opcode not in _EFFECTS:
            self.deferred[result] = text
        else:
            may_switch = opcode == "call" and not (callee(text) or "").startswith("llvm.")
            if awaited or may_switch or opcode in _TERMINATORS:
                self._meet()
            self.body.append(text)

    def _hand_over(self, result: str | None, operands: list[tuple[str, str]]) -> None:
        a, b, c = (self._slot_of(*operand) for operand in operands)
        pair, addend = operands[2]
        # A sum that nothing else reads is updated in place, which keeps the slots in the cache.
        if self.mentions[addend] == 2:
            d = c
            self.deferred.pop(addend, None)
        else:
            d = self._new_slot()
        self.products.append(bytes([a, b, c, d]))
        if result:
            self.slots[result] = d
            self.deferred[result] = f"  {result} = load {pair}, ptr {self._address(d)}"

    def _slot_of(self, pair: str, value: str) -> int:
        if value in self.homes:
            return self.homes[value]
        if value not in self.slots:
            self.slots[value] = self._new_slot()
            address = self._address(self.slots[value])
            self.body.append(f"  store {pair} {value}, ptr {address}")
        return self.slots[value]

    def _new_slot(self) -> int:
        self.slots_used += 1
        return self.slots_used - 1

    def _address(self, slot: int) -> str:
        name = f"%sim.slot.{len(self.body)}"
        self.body.append(_locate(name, slot))
        return name

    def _meet(self) -> None:
        if self.products:
            table = self.module.constant(b"".join(self.products))
            call = f"call i64 @__sim_multiply(ptr {table}, i32 {len(self.products)})"
            self.body += [f"  %sim.met.{len(self.body)} = {call}", *self.deferred.values()]
            self._begin_batch()
