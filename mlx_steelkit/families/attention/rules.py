"""The vjp, jvp and vmap rules of an attention kernel.

The vjp runs the backward kernels. A jvp, or a derivative of the gradient, has no kernel: it is
MLX's own, of the unfused composition, and under "kit" is refused.
"""

from __future__ import annotations  # or a flex call would evaluate those of its rules

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlx_steelkit.core.derivatives import (
    Axes,
    fixed,
    gradients_of,
    mapped_count,
    refusing,
    tangents_of,
    unrolled,
    with_rules,
)
from mlx_steelkit.core.dtypes import dtype_named, is_floating
from mlx_steelkit.core.errors import UnsupportedError
from mlx_steelkit.core.quirks.residency import PAGE_BYTES
from mlx_steelkit.core.quirks.tracers import is_followed
from mlx_steelkit.families.attention import backward, gradients
from mlx_steelkit.families.attention.flex.functions import ScoreTrace
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.attention.unfused import Arrays, Unfused
from mlx_steelkit.runtime.binder import Function, Step, after_steps
from mlx_steelkit.runtime.calls import current_stream
from mlx_steelkit.runtime.context import Route
from mlx_steelkit.runtime.plan import Plan

# As `backward.Backward`, with rules on each function.
_Planned = tuple[Sequence[Plan[Attention]], Function, Sequence[tuple[Sequence[str], Function]]]


def by_score(arrays: Arrays) -> tuple[str, ...]:
    """Those whose gradients take a pass over every score, if a transform follows them."""
    return tuple(
        role
        for role, x in arrays.items()
        if _is_by_score(role) and is_floating(x) and is_followed(x)
    )


def _is_by_score(role: str) -> bool:
    return role == "mask" or "score_argument" in role


@dataclass
class Differentiable:
    """One problem, on the current stream. Its arrays are named as `Unfused` has them."""

    problem: Attention
    launch: Function
    route: Route
    roles: Sequence[str]
    by_score: Sequence[str]
    returns_lse: bool  # the caller sees it
    # Runs the op on arrays with a larger batch, if that cannot change what it computes.
    reenter: Callable[[Arrays], list[mx.array]] | None = None
    traces: Mapping[str, ScoreTrace] = field(default_factory=dict)
    kept: Arrays = field(default_factory=dict)  # beside `roles`, and hidden from MLX
    stream: mx.Stream = field(default_factory=current_stream)

    def function(self) -> Function:
        """From the arrays of `roles` to the result and the lse's two parts. It can be reused."""
        planned: list[_Planned] = []  # by the first gradient. In `self`, it would make a cycle
        vjp = functools.partial(self._vjp, planned)
        ruled = self._ruled(
            self._forward if self.traces else self.launch, self._unfused, vjp, self._folded
        )
        return after_steps(map(self._guards, self.roles), ruled)

    def _guards(self, role: str) -> list[Step]:
        """They refuse the derivatives that the rules would give as zeros."""
        formats = {"k": self.problem.key_format, "v": self.problem.value_format}
        if formats.get(role.partition("_")[0]):
            return [_fixed_if_codes]
        return [_fixed_if_floating] if _is_by_score(role) and role not in self.by_score else []

    def _named(self, inputs: Sequence[mx.array]) -> dict[str, mx.array]:
        return dict(zip(self.roles, inputs, strict=False), **self.kept)

    def _ruled(
        self,
        kernel: Function,
        unfused: Function,
        vjp: Callable[..., list[mx.array]] | None = None,
        folded: Callable[..., list[mx.array] | None] | None = None,
    ) -> Function:
        """`unfused` computes what `kernel` does. By default, vmap makes one call for each index."""

        def of_unfused(primals: Any, cotangents: Any, _: Any) -> list[mx.array]:
            return gradients_of(unfused, primals, cotangents)

        def vmap(inputs: Sequence[mx.array], axes: Axes) -> Any:
            if found := folded and folded(inputs, axes):
                return found, [0] * len(found)
            return unrolled(self._ruled(kernel, unfused, vjp), inputs, axes)

        return with_rules(
            kernel,
            functools.partial(self._on_stream, vjp or of_unfused),
            functools.partial(self._on_stream, tangents_of, unfused),
            functools.partial(self._on_stream, vmap),
        )

    def _on_stream(self, rule: Callable[..., Any], *arguments: Any) -> Any:
        with mx.stream(self.stream):
            return rule(*arguments)

    def _forward(self, *inputs: mx.array) -> list[mx.array]:
        return self.launch(*Unfused(self.problem, self._named(inputs), self.traces).operands())

    def _unfused(self, *inputs: mx.array) -> list[mx.array]:
        if self.route.policy == "kit":
            raise UnsupportedError(
                f"[{self.problem.op}] no kit kernel finds a jvp or a second derivative. Under "
                'the policy "auto" MLX does, and stores the scores.'
            )
        self._require_unchanged()
        whole = Unfused(self.problem, self._named(inputs), self.traces)
        result, lse_parts = whole.densified(mx.float32).results()
        return [result.astype(dtype_named(self.problem.dtype)), lse_parts]

    def _require_unchanged(self) -> None:
        if "score" in self.traces:
            self.traces["score"].require_unchanged()

    def _folded(self, inputs: Sequence[mx.array], axes: Axes) -> list[mx.array] | None:
        """The mapped axis joins the batch."""
        mapped = {
            role: axis for role, axis in zip(self.roles, axes, strict=True) if axis is not None
        }
        if self.reenter is None or "sinks" in mapped:
            return None
        arrays, count, batch = self._named(inputs), mapped_count(inputs, axes), self.problem.batch
        for role, x in arrays.items():
            x = mx.moveaxis(x, mapped[role], 0) if role in mapped else x
            if role in mapped or not (role == "sinks" or (role == "mask" and len(x) == 1)):
                inner = x.shape[-1 if role == "key_ranges" else -3 :]
                arrays[role] = mx.broadcast_to(x, (count, batch, *inner)).flatten(0, 1)
        return [mx.unflatten(x, 0, (count, batch)) for x in self.reenter(arrays)]

    def _vjp(
        self,
        planned: list[_Planned],
        primals: Sequence[mx.array],
        cotangents: Sequence[mx.array],
        outputs: Any,
    ) -> list[mx.array]:
        self._require_unchanged()
        if not planned:
            planned.append(self._plan_backward(primals))
        plans, preprocess, parts = planned[0]
        if self.route.session:
            for plan in plans:
                self.route.session.record(plan)

        # Unless the caller sees the lse, its cotangent is zeros, which would take a launch to fill.
        cotangents = cotangents[: 1 + self.returns_lse]
        preprocessed = preprocess(*map(mx.stop_gradient, (*outputs, *cotangents)))
        # MLX evaluates all of a function's outputs or none, and an unused gradient is to be free.
        found: dict[str, mx.array] = {}
        for roles, part in parts:
            found.update(zip(roles, part(*primals, *cotangents, *preprocessed), strict=True))
        pairs = zip(self.roles, primals, strict=True)
        return [found[role] if role in found else mx.zeros_like(x) for role, x in pairs]

    def _plan_backward(self, primals: Sequence[mx.array]) -> _Planned:
        problem = self.problem.toward("result", self.returns_lse)
        whole = Unfused(problem, self._named(primals), self.traces)
        plans, preprocess, parts = backward.planned(whole, self.route, self.by_score)
        plain = functools.partial(_with_d_lse, _preprocessed)
        return (
            plans,
            self._ruled(functools.partial(_with_d_lse, preprocess), plain) if preprocess else plain,
            [(roles, self._part(problem, roles, find)) for roles, find in parts],
        )

    def _part(self, problem: Attention, roles: Sequence[str], find: backward.Finder) -> Function:
        """Some gradients, from the primals, one or two cotangents and the preprocessed two."""

        def kernel(*inputs: mx.array) -> list[mx.array]:
            given = self._named(inputs)
            given["row_stats"], given["cotangent"] = inputs[-2:]
            return find(Unfused(problem, given, self.traces))

        def unfused(*inputs: mx.array) -> list[mx.array]:
            primals, cotangents = inputs[: len(self.roles)], inputs[len(self.roles) : -2]

            def seen(*primals: mx.array) -> list[mx.array]:
                return self._unfused(*primals)[: len(cotangents)]

            found = self._named(gradients_of(seen, primals, cotangents))
            return [found[role] for role in roles]

        return self._ruled(kernel, unfused)


def _preprocessed(*given: mx.array) -> list[mx.array]:
    """What `launches.preprocess` gives."""
    return [gradients.row_stats(*given), given[2]]


def _with_d_lse(preprocess: Function, *given: mx.array) -> list[mx.array]:
    """`given` are the result, the lse's parts, and the cotangents of the first or of both."""
    rows = given[0].shape[:3]
    d_lse = given[3][..., 1] if len(given) > 3 else mx.as_strided(_zeros(), rows, (0, 0, 0))
    return preprocess(*given[:3], d_lse)


@functools.cache
def _zeros() -> mx.array:
    """They fill a page. No op makes them, so any thread can use them."""
    return mx.array([0.0] * (PAGE_BYTES // mx.float32.size))


_unmarked = refusing(
    "attention has no derivative in a mask or a score_mod's operand that an inner mx.grad, mx.vjp "
    "or mx.jvp has already read: call attention before taking that inner derivative"
)


def _fixed_if_floating(x: mx.array) -> mx.array:
    return _unmarked(x) if is_floating(x) else x


def _fixed_if_codes(x: mx.array) -> mx.array:
    return x if is_floating(x) else fixed(x)
