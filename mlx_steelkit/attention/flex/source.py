"""Prints a traced score_mod or mask_mod as a struct for attn/functions.h.

What no place changes is worked out once, when the kernel starts, and kept as members.
"""

from collections.abc import Sequence

from mlx_steelkit.attention.problem import Function
from mlx_steelkit.codegen.expressions import expression, held_as
from mlx_steelkit.codegen.source import Draft
from mlx_steelkit.tracer.program import OPERATIONS, Node, Program

_ARGUMENTS = ("score", "b", "h", "q_idx", "kv_idx")
# A main loop has up to 64 copies of a function. Past this cost for each score, it is called.
_MAX_INLINED_COST = 250
# These pass an absolute error on to the logit as they are, or scaled.
_LINEAR = ("Add", "Subtract", "Multiply", "Negative", "Square", "Select", "AsType")
_STEPS = ("Floor", "Ceil", "Round", "Remainder", "FloorDivide", "Sign")


def declare(draft: Draft, role: str, function: Function) -> tuple[str, str]:
    """The template arguments of a ScoreTraced or a TestTraced, and its first two members."""
    name, program = f"Traced{role.title()}", function.program
    tables = {f"{role}_{i}": draft.take(f"{role}_{i}") for i in range(len(program.inputs))}
    draft.take(f"{role}_offset")
    draft.includes.append("attn/functions.h")
    results = 1 + (role == "score" and draft.variant.form.goal != "result")
    draft.config += _Printer(program, results).struct(name, list(tables.values()))
    origin = "attn::OffsetByBatch" if function.offsets > 1 else "attn::Offset"
    members = f"config::{name}::of({', '.join(tables)}), steelkit::{origin}::of({role}_offset)"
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
            if i in self._amplified or node.op not in _LINEAR:
                self._amplified.update(node.args)
            if i in self._exact or node.op in _STEPS or not node.is_float:
                self._exact.update(node.args)

    def struct(self, name: str, elements: Sequence[str]) -> list[str]:
        tables = {f"x{i}": f"const device {element}*" for i, element in enumerate(elements)}
        members, once, always = dict(tables), [], []
        for i, node in enumerate(self._nodes):
            is_varying = bool(self._follows[i]) or i in self._results
            if self._divides_by_constant(i):
                members[f"r{i}"] = "float"
                once.append(f"    const float r{i} = 1.0f / {self._name(node.args[1])};")
            if node.op in ("Sum", "Literal"):
                continue
            line = f"    const {held_as(node)} v{i} = {self._value(i)};"
            (always if is_varying else once).append(line)
            for arg in node.args if is_varying else ():
                if not self._follows[arg] and self._nodes[arg].op != "Literal":
                    members[f"v{arg}"] = held_as(self._nodes[arg])

        is_score = "score" in self._arguments
        results = ", ".join(f"v{i}" for i in self._results)
        inlining = "STEELKIT_FUNC" if self._cost() <= _MAX_INLINED_COST else "STEELKIT_CALLED"
        given = ", ".join(f"{kind} {table}" for table, kind in tables.items())
        taken = ", ".join(f"{'float' if x == 'score' else 'int'} {x}" for x in self._arguments)
        return [
            f"struct {name} {{",
            *(f"  {kind} {member};" for member, kind in members.items()),
            f"  static STEELKIT_FUNC {name} of({given}) {{",
            *once,
            f"    return {{{', '.join(members)}}};",
            "  }",
            f"  {inlining} {'attn::Logit' if is_score else 'bool'}",
            f"  evaluate({taken}) const thread {{",
            *always,
            f"    return {{{results}}};" if is_score else f"    return {results};",
            "  }",
            "};",
        ]

    def _name(self, i: int) -> str:
        node = self._nodes[i]
        if node.op == "Literal":
            return f"{held_as(node)}({expression(node, ())})"
        return self._arguments[node.value] if node.op == "Sum" else f"v{i}"

    def _value(self, i: int) -> str:
        node = self._nodes[i]
        args = [self._name(arg) for arg in node.args]
        if node.op in ("Field", "Take"):  # a field has one element
            return f"{held_as(node)}(x{node.value}[{f'uint({args[0]})' if args else 0}])"
        return expression(node, args, self._leaner_form(i, node))

    def _leaner_form(self, i: int, node: Node) -> str | None:
        if node.op == "Index" and self._nodes[node.args[0]].dtype == "int32":
            is_natural = self._name(node.args[0]) in ("b", "h", "kv_idx")
            return "lesser({}, {} - 1)" if is_natural else "attn::index({}, {})"
        if self._divides_by_constant(i):
            return f"{{}} * r{i}"
        if node.op == "Tanh" and i not in self._amplified | self._exact:
            return "attn::coarse_tanh({})"
        if node.op == "Power" and node.is_float and i not in self._exact and self._follows[i]:
            return "attn::coarse_power({}, {})"
        return None

    def _divides_by_constant(self, i: int) -> bool:
        node = self._nodes[i]
        return (
            node.op == "FastDivide" and bool(self._follows[i]) and not self._follows[node.args[1]]
        )

    def _cost(self) -> int:
        """Of what differs from one score to the next, along a row."""
        return sum(
            OPERATIONS[node.op].cost
            for node, follows in zip(self._nodes, self._follows, strict=True)
            if node.op in OPERATIONS and follows & {"score", "kv_idx"}
        )
