"""mlx-lm's training loss, on `linear_cross_entropy` wherever that is shown to be the same."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_steelkit.families.gemm.norms import target
from mlx_steelkit.families.gemm.ops.loss import linear_cross_entropy
from mlx_steelkit.integrations.guards import Unfamiliar
from mlx_steelkit.integrations.heads import Head, head_of
from mlx_steelkit.runtime.context import current_route, policy

# From a model, a batch of tokens and each one's (offset, length), to the mean loss and its count.
Loss = Callable[[Any, mx.array, mx.array], tuple[mx.array, mx.array]]


def with_fused_loss(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps mlx-lm's `train` or `evaluate`, and says on stderr which loss it gets."""
    signature = inspect.signature(function)
    if not {"model", "loss"} <= signature.parameters.keys():
        return function

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        bound.arguments["loss"], text = loss_for(bound.arguments["model"], bound.arguments["loss"])
        _say(text)
        return function(*bound.args, **bound.kwargs)

    return wrapped


def loss_for(model: nn.Module, usual: Loss) -> tuple[Loss, str]:
    """The loss to use in place of `usual`, and a sentence about it."""
    try:
        if current_route().policy == "stock":
            raise Unfamiliar('the policy is "stock"')
        if mx.default_device() == mx.gpu and target(current_route()) is None:
            # The stock route multiplies in float32, which such a GPU does far more slowly.
            raise Unfamiliar("the kit has no kernels for this GPU")
        _require_same_loss(usual)
        head = head_of(model)
    except Unfamiliar as why:
        return usual, _declined(why)
    said = set()

    def loss(model: Any, batch: mx.array, lengths: mx.array) -> tuple[mx.array, mx.array]:
        try:
            return _fused(head, model, batch, lengths)
        except Unfamiliar as why:
            if (text := _declined(why)) not in said:
                said.add(text)
                _say(text)
            return usual(model, batch, lengths)

    steps = f", then {head.tail}" if head.tail and str(head.tail) else ""
    return loss, f"the loss is linear_cross_entropy on {head.path}{steps}, and stores no logits"


def _fused(head: Head, model: Any, batch: mx.array, lengths: mx.array) -> tuple[mx.array, mx.array]:
    x, w, bias = head.run(model, batch[:, :-1])
    places = mx.arange(1, batch.shape[1])
    counts = (lengths[:, :1] <= places) & (places <= lengths[:, 1:])
    targets = mx.where(counts, batch[:, 1:].astype(mx.int32), -100)
    total = linear_cross_entropy(x, w, targets, bias, epilogue=head.tail, reduction="sum")
    return total / counts.sum(), counts.sum()


def _require_same_loss(usual: Loss) -> None:
    """Which tokens count, and how, is mlx-lm's to change. So both losses meet a small batch."""
    with policy("stock"), mx.stream(mx.cpu):
        keys = mx.random.split(mx.random.key(0), 3)
        model = _Bigram(*(mx.random.normal((11, 4), key=key) for key in keys[:2]))
        batch = mx.random.randint(0, 11, (3, 8), key=keys[2])
        lengths = mx.array([[0, 8], [2, 5], [0, 3]])
        ours = _fused(Head("head", None), model, batch, lengths)
        try:
            pairs = zip(ours, usual(model, batch, lengths), strict=True)
            is_same = all(mx.allclose(*pair, rtol=1e-5) for pair in pairs)
        except Exception:  # it may want anything of a model
            is_same = False
    if not is_same:
        raise Unfamiliar("it is not the mean cross-entropy that the kit knows")


class _Bigram(nn.Module):
    def __init__(self, table: mx.array, weight: mx.array) -> None:
        super().__init__()
        # Its constructor would draw from the random stream that training is about to use.
        self.table, self.head = table, nn.Linear.__new__(nn.Linear)
        nn.Module.__init__(self.head)
        self.head.weight = weight

    def __call__(self, tokens: mx.array) -> mx.array:
        return self.head(self.table[tokens])


def _declined(why: Unfamiliar) -> str:
    return f"the loss is mlx-lm's own, because {why}"


def _say(text: str) -> None:
    print(f"mlx_steelkit: {text}", file=sys.stderr)
