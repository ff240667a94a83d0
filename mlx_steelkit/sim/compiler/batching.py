"""Lets a lane of an unchecked kernel hand over many MMAs for one fiber switch.

A switch costs several times the arithmetic. In optimised code, a GEMM's inner loop is a straight
run of MMAs that do not need each other's results. Each becomes three stores into the lane's
operands (runtime/worker.h), and the lanes meet once, just before a result is needed.
"""

import re

from .ir import NAME, Function, Module, callee

# As in runtime/worker.h: in words, a product is a, b and c, each with a word for each lane.
_MAX_BATCH, _LANES = 32, 32

_MMA = re.compile(rf"  (?:(%{NAME}) = )?(?:tail )?call [^@]*@__sim_mma\((.*)\)")
_INSTRUCTION = re.compile(rf"  (?:(%{NAME}) = )?(?:tail )?(\w+)")
_VALUE = re.compile(rf"%{NAME}")
_NUMBERED = re.compile(r"(?<=%)(?=\d)|^(?=\d+:)")
_ATTRIBUTES = re.compile(r"\b(?:noundef|signext|zeroext|range\([^)]*\)) ")
_TERMINATORS = {"br", "switch", "ret", "unreachable"}
_EFFECTS = {"load", "store", "call", "atomicrmw", "cmpxchg", *_TERMINATORS}


def batch_mmas(module: Module) -> None:
    for function in module.functions:
        if any("@__sim_mma(" in text for text in function.body):
            _Batcher().rewrite(function)
    module.declare("ptr @__sim_operands()", "i64 @__sim_multiply(i32)")


class _Batcher:
    def __init__(self) -> None:
        self.body: list[str] = []
        self.products = 0  # handed over since the lanes last met
        self.pending: set[str] = set()  # their results, and what is computed from those
        self.deferred: list[str] = []  # the instructions that define `pending`

    def rewrite(self, function: Function) -> None:
        # LLVM wants numbered values in order, so they get names before anything moves.
        function.heading = _NUMBERED.sub("n", function.heading)
        for text in function.body:
            self._take(_NUMBERED.sub("n", text))
        self.body.insert(1, "  %sim.operands = call ptr @__sim_operands()")
        function.body = self.body

    def _take(self, text: str) -> None:
        instruction = _INSTRUCTION.match(text)
        result, opcode = instruction.groups() if instruction else (None, None)
        dependent = not self.pending.isdisjoint(_VALUE.findall(text))
        if mma := _MMA.match(text):
            if dependent or self.products == _MAX_BATCH:
                self._meet()
            self._hand_over(result, _ATTRIBUTES.sub("", mma[2]).split(", "))
        elif dependent and result and opcode not in _EFFECTS:
            self.pending.add(result)
            self.deferred.append(text)
        else:
            may_switch = opcode == "call" and not (callee(text) or "").startswith("llvm.")
            if dependent or may_switch or opcode in _TERMINATORS:
                self._meet()
            self.body.append(text)

    def _hand_over(self, result: str | None, operands: list[str]) -> None:
        for index, operand in enumerate(operands):
            slot, word = f"%sim.slot.{len(self.body)}", (3 * self.products + index) * _LANES
            self.body.append(f"  {slot} = getelementptr i64, ptr %sim.operands, i32 {word}")
            self.body.append(f"  store {operand}, ptr {slot}")
        self.products += 1
        if result:
            self.pending.add(result)
            self.deferred.append(f"  {result} = load i64, ptr {slot}")  # d replaces c

    def _meet(self) -> None:
        if self.products:
            call = f"  %sim.met.{len(self.body)} = call i64 @__sim_multiply(i32 {self.products})"
            self.body += [call, *self.deferred]
            self.products, self.pending, self.deferred = 0, set(), []
