"""The vjp, jvp and vmap rules of an attention kernel.

The vjp runs the backward kernels. A jvp, or a derivative of the gradient, has no kernel: it is
MLX's own, of the unfused composition, and under "kit" is refused.
"""

from __future__ import annotations  # or each call would evaluate those of its rules

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_steelkit.core.derivatives import fixed, gradients_of, tangents_of, with_rules
from mlx_steelkit.core.dtypes import dtype_named, is_floating
from mlx_steelkit.core.errors import UnsupportedError
from mlx_steelkit.core.quirks.tracers import is_followed
from mlx_steelkit.families.attention import backward, gradients
from mlx_steelkit.families.attention.call import FACTORS
from mlx_steelkit.families.attention.flex.functions import ScoreTrace
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.attention.unfused import Arrays, Unfused
from mlx_steelkit.runtime.binder import Function
from mlx_steelkit.runtime.context import Route


@dataclass
class Differentiable:
    """One call. Its arrays are named as `Unfused` has them."""

    problem: Attention
    launch: Function
    route: Route
    traces: Mapping[str, ScoreTrace]
    returns_lse: bool  # the caller sees it
    # Runs the op on arrays with a larger batch, if that cannot change what it computes.
    reenter: Callable[[Arrays], list[mx.array]] | None

    def __call__(self, arrays: Arrays) -> list[mx.array]:
        """The result and the lse's two parts."""
        # A block mask's lists are kept with its very array, which MLX would replace.
        is_kept = "blocks" in arrays and not is_followed(arrays["blocks"])
        self._kept = {"blocks": arrays["blocks"]} if is_kept else {}
        self._roles = [role for role in arrays if role not in self._kept]
        # These take a pass over every score, so they are left out where no transform follows them.
        self._by_score = [
            role
            for role, x in arrays.items()
            if (role == "mask" or "score_argument" in role) and is_floating(x) and is_followed(x)
        ]
        self._stream = mx.default_stream(mx.default_device())
        inputs = [
            fixed(x) if role in FACTORS and not is_floating(x) else x
            for role, x in arrays.items()
            if role not in self._kept
        ]
        return self._ruled(self._forward, self._unfused, self._vjp, self._folded)(*inputs)

    def _named(self, inputs: Sequence[mx.array]) -> dict[str, mx.array]:
        return dict(zip(self._roles, inputs, strict=False)) | self._kept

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

        def vmap(inputs: Sequence[mx.array], axes: Sequence[int | None]) -> Any:
            pairs = list(zip(inputs, axes, strict=True))
            count = next(x.shape[axis] for x, axis in pairs if axis is not None)
            lined = [x if axis is None else mx.moveaxis(x, axis, 0) for x, axis in pairs]
            found = folded and folded(count, lined, axes)
            if not found:
                again = self._ruled(kernel, unfused, vjp)
                each = (
                    again(*(x if a is None else x[i] for x, a in zip(lined, axes, strict=True)))
                    for i in range(count)
                )
                found = [mx.stack(list(parts)) for parts in zip(*each, strict=True)]
            return found, [0] * len(found)

        return with_rules(
            kernel,
            functools.partial(self._on_stream, vjp or of_unfused),
            functools.partial(self._on_stream, tangents_of, unfused),
            functools.partial(self._on_stream, vmap),
        )

    def _on_stream(self, rule: Callable[..., Any], *arguments: Any) -> Any:
        with mx.stream(self._stream):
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

    def _folded(
        self, count: int, inputs: Sequence[mx.array], axes: Sequence[int | None]
    ) -> list[mx.array] | None:
        """The mapped axis joins the batch."""
        mapped = {role for role, axis in zip(self._roles, axes, strict=True) if axis is not None}
        if self.reenter is None or "sinks" in mapped:
            return None
        arrays, batch = self._named(inputs), self.problem.batch
        for role, x in arrays.items():
            if role in mapped or not (role == "sinks" or (role == "mask" and len(x) == 1)):
                inner = x.shape[-1 if role == "key_ranges" else -3 :]
                arrays[role] = mx.broadcast_to(x, (count, batch, *inner)).flatten(0, 1)
        return [mx.unflatten(x, 0, (count, batch)) for x in self.reenter(arrays)]

    def _vjp(
        self, primals: Sequence[mx.array], cotangents: Sequence[mx.array], outputs: Any
    ) -> list[mx.array]:
        self._require_unchanged()
        result, lse_parts, cotangent, d_lse_parts = map(mx.stop_gradient, (*outputs, *cotangents))
        given = result, lse_parts, cotangent, d_lse_parts[..., 1]
        whole = Unfused(
            self.problem.toward("result", self.returns_lse), self._named(primals), self.traces
        )
        preprocess, parts = backward.parts(whole, self.route, self._by_score)
        if preprocess:
            (stats,) = self._ruled(preprocess, lambda *xs: [gradients.row_stats(*xs)])(*given)
        else:
            stats = gradients.row_stats(*given)

        # MLX evaluates all of a function's outputs or none, and an unused gradient is to be free.
        found: dict[str, mx.array] = {}
        for roles, find in parts:
            part = self._part(whole, roles, find)
            found |= zip(roles, part(*primals, *cotangents, stats), strict=True)
        pairs = zip(self._roles, primals, strict=True)
        return [found[role] if role in found else mx.zeros_like(x) for role, x in pairs]

    def _part(self, whole: Unfused, roles: Sequence[str], find: backward.Finder) -> Function:
        """Some gradients, from the primals, their two cotangents and the row stats."""

        def kernel(*inputs: mx.array) -> list[mx.array]:
            given = self._named(inputs) | {"cotangent": inputs[-3], "row_stats": inputs[-1]}
            found = find(whole.having(**given))
            return [found[role] for role in roles]

        def unfused(*inputs: mx.array) -> list[mx.array]:
            found = self._named(gradients_of(self._unfused, inputs[:-3], inputs[-3:-1]))
            return [found[role] for role in roles]

        return self._ruled(kernel, unfused)
