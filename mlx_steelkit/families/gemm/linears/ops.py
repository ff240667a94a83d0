"""Several layers on one input, in as few launches as will take them."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from threading import get_ident
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_steelkit.core.arguments import Signature, signature_of
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.layers import METAL_BUFFERS
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.core.quantized import Quantized
from mlx_steelkit.families.gemm import norms, planner, stock
from mlx_steelkit.families.gemm.call import Call
from mlx_steelkit.families.gemm.epilogue import run
from mlx_steelkit.families.gemm.linears.problem import Calls, Linears, joined
from mlx_steelkit.families.gemm.ops.layers import Weight, linear_call
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.families.gemm.shapes import describe
from mlx_steelkit.runtime import warm
from mlx_steelkit.runtime.calls import is_watched, prepared
from mlx_steelkit.runtime.context import current_route


class _Group(NamedTuple):
    """Layers that share a launch, by their places among the weights."""

    layers: list[int]
    call: Calls
    places: list[tuple[int, int]]  # of the call's arrays: a layer, and which of its own


def linears(
    x: mx.array,
    weights: Sequence[Weight],
    biases: Sequence[mx.array | None] | None = None,
    *,
    norm: norms.NormArguments | None = None,
) -> list[mx.array]:
    """`x @ w.T + bias` for each weight, such as those of q, k and v. None is copied or joined.

    `norm=(weight or None, eps)` first normalizes `x`, as `mx.fast.rms_norm` does.
    """
    return shaped((), x, weights, biases, norm)


def shaped(
    shapes: tuple[Shape, ...],
    x: mx.array,
    weights: Sequence[Weight],
    biases: Sequence[mx.array | None] | None,
    norm: norms.NormArguments | None = None,
) -> list[mx.array]:
    """`linears`, with its results reshaped if there are `shapes`."""
    biases = _checked_biases(weights, biases)
    if not isinstance(x, mx.array):
        raise TypeError(f"[linears] x must be an mx.array, not {type(x).__name__}")
    scale, eps = ([], None) if norm is None else norms.checked("linears", norm)
    route, flat = current_route(), [x, *scale]
    forms = tuple([_form(w, bias, flat) for w, bias in zip(weights, biases)])  # noqa: B905
    is_noted = is_watched() or (route.session and route.session.plans is not None)
    is_plain = not (is_noted or None in forms)
    launches = warm.table_for(get_ident(), forms, eps, shapes, route) if is_plain else None
    if launches and (known := launches.get(flat)):
        function, pick = known
        return function(*pick(flat))

    calls, arrays = [], []
    for i, (w, bias) in enumerate(zip(weights, biases, strict=True)):
        try:
            call, own = linear_call(w, bias, None, None, False)
        except (TypeError, ValueError) as error:
            raise _of_weight(i, error) from None
        calls.append(norms.normed(call, bool(scale), eps))
        arrays.append((x, *own, *scale))

    table = warm.table_for(get_ident(), _groups, *calls, route)
    if (groups := table.get(flat)) is None:
        signatures = tuple(map(_signature, itertools.count(), calls, arrays))
        groups = _groups(tuple(calls), signatures, norms.target(route))
        table.add(flat, groups)
    if not groups:
        if eps is not None:
            named = dict(zip(calls[0].roles, arrays[0], strict=True))
            x = stock.normalized(eps, named, mx.result_type(x, *scale, x))
        bare = (norms.normed(call, False, None) for call in calls)
        found = [
            run(call, (x, *own[1 : len(call.roles)]), None, (), None)
            for call, own in zip(bare, arrays, strict=True)
        ]
        return list(map(mx.reshape, found, shapes)) if shapes else found

    results: dict[int, mx.array] = {}
    for layers, shared, places in groups:
        given = [arrays[layer][place] for layer, place in places]
        if len(layers) == 1:
            y = run(calls[layers[0]], given, None, (), None)
            results[layers[0]] = y.reshape(shapes[layers[0]]) if shapes else y
            continue
        shared = shared._replace(shapes=shapes and tuple(shapes[i] for i in layers))
        function = prepared(shared, route, given).function
        assert function is not None
        results.update(zip(layers, function(*given), strict=True))
        if launches and len(groups) == 1:
            launches.add(flat, (function, _picker(arrays, len(scale), places)))
    return [results[i] for i in range(len(calls))]


def _form(w: Weight, bias: mx.array | None, arrays: list[mx.array]) -> Hashable | None:
    """Adds a layer's arrays in `linear_call`'s order, and gives the rest of it, if it is plain."""
    if not isinstance(w, Quantized):
        arrays += (w,) if bias is None else (w, bias)
        return bias is None
    packed, scales, biases, group_size, bits, mode, global_scale = w
    arrays += (packed, scales) if bias is None else (packed, bias, scales)
    if biases is not None:
        arrays.append(biases)
    if global_scale is not None:
        arrays.append(global_scale)
    if type(group_size) is type(bits) is int and type(mode) is str:
        return group_size, bits, mode, bias is None, biases is None, global_scale is None
    return None


def _picker(
    arrays: Sequence[Sequence[mx.array]], scales: int, places: Sequence[tuple[int, int]]
) -> Callable[..., Any]:
    """Takes a launch's arrays from a list of x, the norm's weight, and then each layer's own."""
    count = itertools.count(1 + scales)
    own = [(0, *itertools.islice(count, len(each) - 1 - scales), 1) for each in arrays]
    return operator.itemgetter(*(own[layer][place] for layer, place in places))


def _signature(place: int, call: Call, arrays: Sequence[mx.array]) -> Signature:
    try:
        describe(call, signature := signature_of(call, arrays))
    except (TypeError, ValueError) as error:
        raise _of_weight(place, error) from None
    return signature


def _of_weight(place: int, error: Exception) -> Exception:
    cause = str(error).removeprefix("[linear] ")
    return type(error)(f"[linears] with weights[{place}] as w, {cause}")


def _checked_biases(
    weights: Sequence[Weight], biases: Sequence[mx.array | None] | None
) -> Sequence[mx.array | None]:
    if not isinstance(weights, tuple | list) or isinstance(weights, Quantized):
        raise TypeError(f"[linears] weights must be a list, not {type(weights).__name__}")
    if not weights:
        raise ValueError("[linears] weights must hold at least one weight")
    if biases is None:
        return [None] * len(weights)
    if not isinstance(biases, tuple | list):
        raise TypeError(f"[linears] biases must be a list or None, not {type(biases).__name__}")
    if len(biases) != len(weights):
        raise ValueError(
            "[linears] biases must have an array or None for each weight, but has "
            f"{len(biases)} for {len(weights)}"
        )
    return biases


@functools.lru_cache(maxsize=2048)
def _groups(
    calls: tuple[Call, ...], signatures: tuple[Signature, ...], chip: Chip | None
) -> list[_Group]:
    """Each layer joins the first launch that can take it. None if they are better run apart."""
    problems = [form.problem for form in map(describe, calls, signatures)]
    if chip is None or not all(planner.one_launch(each, chip) for each in problems):
        return []
    found: list[list[int]] = []
    for i, problem in enumerate(problems):
        taking = (each for each in found if _can_share([*(problems[j] for j in each), problem]))
        if (layers := next(taking, None)) is None:
            found.append([i])
        else:
            layers.append(i)

    def group(layers: list[int]) -> _Group:
        places = joined({role: (i, j) for j, role in enumerate(calls[i].roles)} for i in layers)
        return _Group(layers, Calls(tuple(calls[i] for i in layers)), list(places.values()))

    return list(map(group, found))


def _can_share(members: Sequence[Gemm]) -> bool:
    return (
        len({(each.dtype, each.format) for each in members}) == 1
        and not any(each.is_empty or each.addend == "full" for each in members)
        and Linears(tuple(members)).buffers <= METAL_BUFFERS
    )
