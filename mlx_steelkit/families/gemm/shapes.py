"""Checks a product's arguments, and works out the problem that they pose."""

import functools
import math
from dataclasses import replace

import mlx.core as mx

from mlx_steelkit.core.arguments import Signature, broadcast
from mlx_steelkit.core.dtypes import dtype_name
from mlx_steelkit.core.operands import Operand, Shape
from mlx_steelkit.core.quantized import Format, mismatch
from mlx_steelkit.families.gemm.call import Call
from mlx_steelkit.families.gemm.forms import Form, steps_to
from mlx_steelkit.families.gemm.problem import (
    SIDES,
    Gathering,
    Gemm,
    LowRank,
    Masking,
    Norm,
    Segmenting,
    Spread,
)
from mlx_steelkit.runtime.binder import Step

# With fewer rows for each expert, a table of their ranges would cost more than it saves.
_MIN_ROWS_TO_SORT = 2


@functools.lru_cache(maxsize=2048)
def describe(call: Call, signature: Signature) -> Form:
    return _Arguments(call, signature).form()


class _Arguments:
    def __init__(self, call: Call, signature: Signature) -> None:
        inputs = [f"x{i}" for i in range(len(signature) - len(call.roles))]
        self.call, self.inputs = call, inputs
        roles = (*call.roles, *inputs)
        self.given = {role: shape for role, (shape, _) in zip(roles, signature, strict=True)}
        self.dtypes = {role: dtype for role, (_, dtype) in zip(roles, signature, strict=True)}
        # The shapes with every axis that a 1-d operand leaves out.
        self.shapes: dict[str, Shape] = dict(self.given)

    def refuse(self, problem: str) -> ValueError:
        """`problem` names arrays by their roles, in braces."""
        call = self.call
        names = {role: call.name(role) for role in call.roles}
        got = ", ".join(f"{name} {self.given[role]}" for role, name in names.items())
        return ValueError(f"[{call.op}] {problem.format(**names)}: got {got}")

    def form(self) -> Form:
        call, shapes = self.call, self.shapes
        if call.format:
            self._check_quantized(call.format)
        self._check_ranks()
        m, n, k = self._sizes()
        dtype = self._dtype()
        wiring, batch = self._wiring(dtype)
        self.kept = (len(self.given["a"]) > 1, len(self.given["b"]) > 1)
        self.result = batch + (m,) * self.kept[0] + (n,) * self.kept[1]

        addend, up_addend = (self._addend(role, n) for role in ("c", "up_bias"))
        inputs: list[tuple[Spread, int]] = []
        for role, kind in zip(
            self.inputs, call.program.inputs if call.program else (), strict=True
        ):
            if kind.is_table:
                inputs.append(("table", shapes[role][0]))
            elif self.given[role] == (*batch, m, n) == self.result and n > 1:
                inputs.append(("full", 0))  # even if it is one row, since a view takes host time
            else:
                inputs.append((self._spread(role), 0))
        problem = Gemm(
            call.op,
            m,
            n,
            k,
            dtype,
            batch,
            shared_b=math.prod(shapes["b"][:-2]) == 1,
            weight=call.weight,
            addend=addend,
            alpha=call.alpha if addend else 1.0,
            beta=call.beta if addend else 1.0,
            wiring=wiring,
            gated="up" in shapes,
            up_addend=up_addend,
            program=call.program,
            inputs=tuple(inputs),
            out_dtype=self._out_dtype(dtype),
            format=call.format,
            global_scales=("b_global" in shapes, "up_global" in shapes),
            low_ranks=(self._low_rank("b", n), self._low_rank("up", n)),
            reduces="targets" in shapes,
            norm=self._norm(k),
        )
        spread = problem.operands()
        for role in shapes:
            if (
                role.startswith("mask_")
                and broadcast(shapes[role], spread[role].shape) != spread[role].shape
            ):
                raise self.refuse(f"{{{role}}} must broadcast to the blocks {spread[role].shape}")

        problem = self._sorted(problem)
        steps = [
            self._steps(role, spread[role].shape, operand)
            for role, operand in problem.operands().items()
        ]
        return Form(problem, (m, 2) if problem.reduces else self.result, steps)

    def _check_quantized(self, format: Format) -> None:
        shapes = self.shapes
        for side, _ in SIDES:
            if side in shapes and (problem := mismatch(side, format, shapes, self.dtypes)):
                raise self.refuse(problem)
            if (role := f"{side}_global") in shapes:
                shapes[role] = (math.prod(shapes[role]),)

    def _check_ranks(self) -> None:
        shapes, op = self.shapes, self.call.op
        a, b = shapes["a"], shapes["b"]
        is_layer = op in ("linear", "gated_linear", "linear_cross_entropy") and self.call.weight
        if op == "gather_qmm" and len(a) < 2 and shapes.keys() & {"lhs", "rhs"}:
            raise self.refuse("with indices, {a} must have at least two dimensions")
        if "segments" in shapes and (len(a), len(b)) != (2, 2):
            raise self.refuse("{a} and {b} must be matrices")
        if is_layer and len(b) != 2 + ("rhs" in shapes):
            raise self.refuse(
                "{b} must be " + ("(experts, out, in)" if "rhs" in shapes else "(out, in)")
            )
        if is_layer and "rhs" in shapes and len(a) < 3:
            raise self.refuse(
                "with {rhs}, {a} must be (..., M, K); x[:, None] makes each row a matrix"
            )
        if shapes.get("up", b) != b:
            raise self.refuse("{up} must have the shape of {b}")
        if not a or not b:
            raise self.refuse(("{b}" if a else "{a}") + " must have at least one dimension")

    def _sizes(self) -> tuple[int, int, int]:
        shapes, weight, format = self.shapes, self.call.weight, self.call.format
        a, b = shapes["a"], shapes["b"]
        if len(a) == 1:
            shapes["a"] = (1, *a)
        if len(b) == 1:
            shapes["b"] = (*b, 1)
        lines, length = shapes["b"][-2:]
        length = length * 32 // format.bits if format else length
        (m, k), (b_k, n) = shapes["a"][-2:], (length, lines) if weight else (lines, length)
        if k != b_k:
            axis = "last" if weight or len(b) == 1 else "second to last"
            unpacked = f", which unpacks to {lines} x {length}" if format else ""
            raise self.refuse(
                f"the last dimension of {{a}} must match the {axis} of {{b}}{unpacked}"
            )
        return m, n, k

    def _dtype(self) -> str:
        format, weights = self.call.format, ["b", "up"]
        if format:
            parts = ("scales", "biases") if format.is_affine else ()
            weights = [f"{side}_{part}" for side in weights for part in parts]
        roles = ("a", *weights, "c", "up_bias", "norm")
        dtypes = [self.dtypes[role] for role in roles if role in self.given]
        dtype = mx.result_type(*dtypes, dtypes[0])
        is_bare = self.call.eps is None and self.call.op != "linear_cross_entropy"
        takes_complex = is_bare and set(self.call.roles) <= {"a", "b", "c"}
        if not mx.issubdtype(dtype, mx.inexact if takes_complex else mx.floating):
            wanted = "floating-point or complex" if takes_complex else "real floating-point"
            kinds = ", ".join(map(dtype_name, dtypes))
            raise ValueError(f"[{self.call.op}] needs {wanted} input, but got {kinds}")
        return dtype_name(dtype)

    def _out_dtype(self, dtype: str) -> str | None:
        wanted = self.call.out_dtype
        if wanted is None or (dtype_name(wanted) == dtype and not self.call.unrounded):
            return None
        return dtype_name(wanted)

    def _wiring(self, dtype: str) -> tuple[Masking | Gathering | Segmenting | None, Shape]:
        """And the result's batch."""
        shapes = self.shapes
        a_batch, b_batch = shapes["a"][:-2], shapes["b"][:-2]
        for role in shapes.keys() & {"lhs", "rhs", "segments"}:
            if not mx.issubdtype(self.dtypes[role], mx.integer):
                raise self.refuse(
                    f"{{{role}}} must hold integers, not {dtype_name(self.dtypes[role])}"
                )
        if "segments" in shapes:
            if shapes["segments"][-1:] != (2,):
                raise self.refuse("{segments} must be (..., 2)")
            return Segmenting(dtype_name(self.dtypes["segments"])), shapes["segments"][:-1]

        batch = broadcast(shapes.get("lhs", a_batch), shapes.get("rhs", b_batch))
        if batch is None:
            left, right = ("lhs" if "lhs" in shapes else "a"), ("rhs" if "rhs" in shapes else "b")
            raise self.refuse(
                f"the batch dimensions of {{{left}}} and {{{right}}} do not broadcast"
            )
        if shapes.keys() & {"lhs", "rhs"}:
            for role, operand, own in (("lhs", "a", a_batch), ("rhs", "b", b_batch)):
                if role in shapes and 0 not in batch and 0 in own:
                    raise self.refuse(f"{{{operand}}} has no matrices for {{{role}}} to pick")
            lhs, rhs = (dtype_name(self.dtypes[r]) if r in shapes else None for r in ("lhs", "rhs"))
            return Gathering(lhs, rhs, a_batch if lhs else (), b_batch if rhs else ()), batch

        masks = {}
        for role in shapes.keys() & {"mask_out", "mask_lhs", "mask_rhs"}:
            masks[role[5:]] = "bool" if self.dtypes[role] == mx.bool_ else dtype
            # A 1-d operand's masks lack its axis too.
            shape = shapes[role]
            if len(self.given["b"]) == 1 and role != "mask_lhs":
                shape = (*shape, 1)
            if len(self.given["a"]) == 1 and role != "mask_rhs":
                shape = (*shape[:-1], 1, *shape[-1:])
            shapes[role] = shape
        return Masking(self.call.block, **masks) if masks else None, batch

    def _addend(self, role: str, n: int) -> Spread | None:
        if role not in self.shapes:
            return None
        if "rhs" in self.shapes:
            if self.shapes[role] != (self.shapes["b"][0], n):
                raise self.refuse(f"with {{rhs}}, {{{role}}} must be (experts, out)")
            return "expert"
        if broadcast(self.shapes[role], self.result) != self.result:
            raise self.refuse(f"{{{role}}} must broadcast to the result's shape {self.result}")
        return "column" if self._spread(role) in ("scalar", "column") else "full"

    def _low_rank(self, side: str, n: int) -> LowRank | None:
        left, right, shapes = f"{side}_left", f"{side}_right", self.shapes
        if left not in shapes:
            return None
        experts = shapes["b"][:1] if "rhs" in shapes else ()
        rows, rank = self.result[:-1], shapes[left][-1] if shapes[left] else 0
        if not rank:
            raise self.refuse(f"{{{left}}} must be (..., rank), with a rank of at least 1")
        if broadcast(shapes[left][:-1], rows) != rows:
            raise self.refuse(f"{{{left}}} must broadcast to the result's rows, {(*rows, rank)}")
        if shapes[right] != (*experts, rank, n):
            axes = "(experts, rank, out)" if experts else "(rank, out)"
            raise self.refuse(f"{{{right}}} must be {axes}, here {(*experts, rank, n)}")
        dtypes = [dtype_name(self.dtypes[role]) for role in (left, right)]
        if not all("float" in each for each in dtypes):
            raise self.refuse(f"{{{left}}} and {{{right}}} must be real floating-point")
        return LowRank(rank, *(each.replace("float64", "float32") for each in dtypes))

    def _norm(self, k: int) -> Norm | None:
        if self.call.eps is None:
            return None
        if not mx.issubdtype(self.dtypes["a"], mx.floating):
            given = dtype_name(self.dtypes["a"])
            raise self.refuse(f"with a norm, {{a}} must be floating-point, not {given}")
        if self.shapes.get("norm", (k,)) != (k,):
            raise self.refuse(f"{{norm}} must be (in,), here {(k,)}")
        return Norm(self.call.eps, "norm" in self.shapes)

    def _spread(self, role: str) -> Spread:
        """Of an array that broadcasts to the result."""
        shape = list((1,) * (len(self.result) - len(self.given[role])) + self.given[role])
        cols = shape.pop() if self.kept[1] else 1
        rows = shape.pop() if self.kept[0] else 1
        if all(size == 1 for size in (*shape, rows)):
            self.shapes[role] = (cols,)
            return "scalar" if cols == 1 else "column"
        self.shapes[role] = (*shape, rows, cols)
        return "row" if cols == 1 else "full"

    def _sorted(self, problem: Gemm) -> Gemm:
        """Sorted indices make one batch axis of single rows.

        Not if that would repeat A, or the indices, which broadcasting might put out of order.
        """
        wiring, rows = problem.wiring, problem.matrices * problem.m
        if (
            self.call.sorted
            and isinstance(wiring, Gathering)
            and wiring.lhs is None
            and math.prod(self.shapes["a"][:-2]) == problem.matrices
            and math.prod(self.shapes["rhs"]) in (1, problem.matrices)
            and rows >= _MIN_ROWS_TO_SORT * wiring.experts > 0
        ):
            return replace(problem, batch=(rows,), m=1, wiring=replace(wiring, sorted=True))
        return problem

    def _steps(self, role: str, spread: Shape, operand: Operand) -> list[Step]:
        padded = self.shapes[role]
        if len(padded) > len(spread):  # a B whose batch is all ones
            padded = padded[-len(spread) :]
        if role == "rhs" and math.prod(operand.shape) != math.prod(spread):  # one for each row
            padded, spread = (*padded, 1), (*spread, self.shapes["a"][-2])
        return steps_to(operand, self.given[role], self.dtypes[role], padded, spread)
