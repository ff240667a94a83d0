"""Prints a traced score_mod or mask_mod as a struct for attn/functions.h.

What no place changes is worked out once, when the kernel starts, and kept as members. That includes
reciprocals, and the product of several such factors in a row.
"""

import re
from collections.abc import Sequence

from mlx_steelkit.codegen.expressions import expression, held_as
from mlx_steelkit.codegen.source import Draft
from mlx_steelkit.families.attention.problem import Function
from mlx_steelkit.tracer.program import OPERATIONS, Node, Program

# By name, a type and a value.
Definitions = dict[str, tuple[str, str]]

_ARGUMENTS = ("score", "b", "h", "q_idx", "kv_idx")
# A main loop has up to 64 copies of a function. Past this cost for each score, it is called.
_MAX_INLINED_COST = 250
# These pass an absolute error on to the logit as they are, or scaled.
_LINEAR = ("Add", "Subtract", "Multiply", "Negative", "Square", "Select", "AsType")
_STEPS = ("Floor", "Ceil", "Round", "Remainder", "FloorDivide", "Sign")


def declare(draft: Draft, role: str, function: Function) -> tuple[str, str]:
    """The template arguments of a ScoreTraced or a MaskTraced, and its members."""
    name, program = f"Traced{role.title()}", function.program
    tables = {f"{role}_{i}": draft.take(f"{role}_{i}") for i in range(len(program.inputs))}
    draft.take(f"{role}_offset")
    draft.includes.append("attn/functions.h")
    results = 1 + (role == "score" and draft.variant.form.goal != "result")
    draft.config += _Printer(program, results).struct(name, list(tables.values()))
    origin = "attn::OffsetByBatch" if function.offsets > 1 else "attn::Offset"
    given = ", ".join(["scale"] * (role == "score") + [*tables])
    members = f"config::{name}::of({given}), steelkit::{origin}::of({role}_offset)"
    return f"{name}, {origin}", members


class _Printer:
    def __init__(self, program: Program, results: int) -> None:
        self._nodes = nodes = program.nodes
        self._results = range(len(nodes) - results, len(nodes))
        self._arguments = _ARGUMENTS[-program.sums :]
        # The arguments that each node depends on.
        self._follows: list[set[str]] = []
        for node in nodes:
            own = {self._arguments[node.value]} if node.op == "Sum" else set()
            self._follows.append(own.union(*(self._follows[arg] for arg in node.args)))
        # The nodes whose relative error matters, and those whose last place does.
        self._amplified: set[int] = set()
        self._exact: set[int] = set()
        for i, node in reversed(list(enumerate(nodes))):
            is_scaled = node.op == "FastDivide" and not self._follows[node.args[1]]
            if i in self._amplified or not (node.op in _LINEAR or is_scaled):
                self._amplified.update(node.args)
            if i in self._exact or node.op in _STEPS or not node.is_float:
                self._exact.update(node.args)
        self._once: Definitions = {}
        self._always: Definitions = {}
        # Nodes that are a varying value times a constant factor.
        self._multiples: dict[int, tuple[str, str]] = {}

    def struct(self, name: str, elements: Sequence[str]) -> list[str]:
        for i, node in enumerate(self._nodes):
            if node.op != "Literal" and (node.op != "Sum" or node.is_float):
                definitions = self._always if self._follows[i] else self._once
                definitions[f"v{i}"] = held_as(node), self._value(i, node)
        results = ", ".join(f"v{i}" for i in self._results)
        always, used = _needed(self._always, results)
        tables = {f"x{i}": f"const device {each}*" for i, each in enumerate(elements)}
        kinds = tables | {constant: kind for constant, (kind, _) in self._once.items()}
        members = [each for each in kinds if each in used]

        is_score = "score" in self._arguments
        given = ["float scale"] * is_score + [f"{kind} {x}" for x, kind in tables.items()]
        taken = ["float qk"] * is_score + [f"int {each}" for each in _ARGUMENTS[1:]]
        inlining = "STEELKIT_FUNC" if self._cost() <= _MAX_INLINED_COST else "STEELKIT_CALLED"
        return [
            f"struct {name} {{",
            *(f"  {kinds[member]} {member};" for member in members),
            f"  static STEELKIT_FUNC {name} of({', '.join(given)}) {{",
            *_needed(self._once, " ".join(members))[0],
            f"    return {{{', '.join(members)}}};",
            "  }",
            f"  {inlining} {'attn::Logit' if is_score else 'bool'}",
            f"  evaluate({', '.join(taken)}) const thread {{",
            *always,
            f"    return {{{results}}};" if is_score else f"    return {results};",
            "  }",
            "};",
        ]

    def _name(self, i: int) -> str:
        node = self._nodes[i]
        if node.op == "Literal":
            return f"{held_as(node)}({expression(node, ())})"
        return self._arguments[node.value] if node.op == "Sum" and not node.is_float else f"v{i}"

    def _value(self, i: int, node: Node) -> str:
        if multiple := self._multiple(i, node):
            varying, factor = multiple
            self._once[f"f{i}"] = "float", factor
            if node.op == "Tanh":
                return f"attn::tanh_of_exponent({varying} * f{i})"
            self._multiples[i] = varying, f"f{i}"
            return f"{varying} * f{i}"
        args = [self._name(arg) for arg in node.args]
        if node.op in ("Field", "Take"):  # a field has one element
            return f"{held_as(node)}(x{node.value}[{f'uint({args[0]})' if args else 0}])"
        return expression(node, args, self._leaner_form(i, node))

    def _multiple(self, i: int, node: Node) -> tuple[str, str] | None:
        """What varies in a product, and its constant factor. Of a tanh, those of its exponent."""
        if node.op == "Sum":
            return "qk", "scale"
        if node.dtype != "float32" or i in self._exact or not self._follows[i]:
            return None
        if node.op == "Tanh" and i not in self._amplified:
            varying, step = node.args[0], "* (2 * kLog2E)"
        elif node.op in ("Multiply", "FastDivide"):
            varying, constant = node.args
            if node.op == "Multiply" and self._follows[constant]:
                varying, constant = constant, varying
            if self._follows[constant]:
                return None
            step = f"{'*' if node.op == 'Multiply' else '/'} {self._name(constant)}"
        else:
            return None
        base, factor = self._multiples.get(varying, (self._name(varying), "1.0f"))
        return base, f"{factor} {step}"

    def _leaner_form(self, i: int, node: Node) -> str | None:
        if node.op == "Index" and self._nodes[node.args[0]].dtype == "int32":
            is_natural = self._name(node.args[0]) in ("b", "h", "kv_idx")
            return "lesser({}, {} - 1)" if is_natural else "attn::index({}, {})"
        if node.op == "Power" and node.is_float and i not in self._exact and self._follows[i]:
            return "attn::coarse_power({}, {})"
        if node.op == "FastDivide" and i not in self._amplified | self._exact:
            tanh = self._tanh_beside(node.args[1])
            return tanh and f"{{}} * (1 - {tanh} * {tanh})"
        return None

    def _tanh_beside(self, i: int) -> str | None:
        """MLX's derivative of tanh(x) divides by cosh(x)^2. If this node is that, the tanh."""
        square = self._nodes[i]
        if square.op not in ("Square", "Multiply") or len(set(square.args)) != 1:
            return None
        cosh = self._nodes[square.args[0]]
        tanh = Node("Tanh", "float32", cosh.args)
        is_known = cosh.op == "Cosh" and tanh in self._nodes[:i]
        return self._name(self._nodes.index(tanh)) if is_known else None

    def _cost(self) -> int:
        """Of what differs from one score to the next, along a row."""
        return sum(
            OPERATIONS[node.op].cost
            for node, follows in zip(self._nodes, self._follows, strict=True)
            if node.op in OPERATIONS and follows & {"score", "kv_idx"}
        )


def _needed(definitions: Definitions, text: str) -> tuple[list[str], set[str]]:
    """The lines that `text` depends on, and all the names that it and they mention."""
    lines: list[str] = []
    used = set(re.findall(r"\w+", text))
    for name, (kind, value) in reversed(definitions.items()):
        if name in used:
            lines.insert(0, f"    const {kind} {name} = {value};")
            used.update(re.findall(r"\w+", value))
    return lines, used
