"""Records a module's call, with the few side effects that a tape can hold.

They are the uses of a cache, random draws and collectives. Each is made again at every replay, in
its order. Attention stays apart too, so that no graph depends on a cache's length.
"""

import copy
import functools
import inspect
import itertools
import math
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn.layers import distributed

from mlx_steelkit.core.quirks.replay import compiled
from mlx_steelkit.fuser.function import called
from mlx_steelkit.integrations import attention, library, lookups, masks
from mlx_steelkit.integrations.guards import Guard, Read, Unfamiliar
from mlx_steelkit.integrations.layers import kind_of
from mlx_steelkit.integrations.recording import Proxy, Recorder, parts
from mlx_steelkit.integrations.tape import Node, Step, Symbol, Tape, mapped

UPDATE = "update_and_fetch"
_MOST_READABLE = 64  # integers in an argument whose values the code may ask for, such as lengths
_MOST_MISSES = 64
_TWICE = "it gets one array twice, and once as long as a cache"


class Recording(NamedTuple):
    inputs: dict[Node, int]  # with their places in what the guard holds
    steps: list[Step]
    result: Any
    length: int  # that stands for the cache's
    cache: Node | None
    answers: list[tuple[str, Node]]  # what the cache gave each time, and under what name


def is_cache(x: object) -> bool:
    return type(getattr(type(x), UPDATE, None)) is types.FunctionType


def is_keys_and_values(x: object) -> bool:
    return type(x) is tuple and [type(each) is mx.array and each.ndim for each in x] == [4, 4]


def record(guard: Guard, varying: Sequence[Any], is_transformed: bool, is_learning: bool) -> Any:
    """The root is a module, its arguments and its keywords. Raises Unfamiliar.

    `varying` has the places and names of the arguments that are as long as a cache: masks, and the
    keys and values that another layer shares.
    """
    module, args, kwargs = (guard.read(f"{{}}[{i}]", guard.root) for i in range(3))
    guard.fix(guard.read("len({})", args))
    guard.test("tuple({}) == {}", kwargs, tuple(kwargs.value))
    reads = {i: guard.read(f"{{}}[{i}]", args) for i in range(len(args.value))}
    reads |= {name: guard.read(f"{{}}[{name!r}]", kwargs) for name in kwargs.value}
    arrays = {key: x.value for key, x in reads.items() if isinstance(x.value, mx.array)}
    sizes = [n for key, x in arrays.items() for n in x.shape[: -1 if key in varying else None]]
    shared = [x for key in varying if key not in arrays for x in reads[key].value]
    sizes += [n for x in shared for n in (*x.shape[:2], x.shape[3])]
    recorder = _Effects(guard, Tape(_prime_above(max(1024, *sizes)), is_transformed), is_learning)
    given = {key: recorder.argument(read, key in varying) for key, read in reads.items()}
    try:
        named = {name: given.pop(name) for name in kwargs.value}
        result = recorder.stand_in(module)(*given.values(), **named)
        recorder.write_back()
        result = mapped(recorder.node_of, result)
    except Unfamiliar:
        raise
    except Exception as error:  # the code may raise anything, and will again when it really runs
        raise Unfamiliar(f"its code raises {type(error).__name__} on stand-ins") from error
    finally:
        recorder.finish()
    tape = recorder.tape
    return Recording(recorder.inputs, tape.steps, result, tape.length, *recorder.cache_uses())


def _prime_above(size: int) -> int:
    numbers = itertools.count(size + 1)
    return next(n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))


class _Effects(Recorder):
    def __init__(self, guard: Guard, tape: Tape, is_learning: bool) -> None:
        super().__init__(guard, tape)
        self._is_learning, self._has_drawn, self._is_padded = is_learning, False, False
        self._cache: tuple[Read, Node] | None = None
        self._answers: list[tuple[str, Node]] = []
        self._offset: tuple[Node, Symbol] | None = None  # while reading it again changes nothing
        self._arguments: dict[Node, Symbol] = {}
        self._shared: dict[tuple[int, Node], Symbol] = {}

    def argument(self, read: Read, varies: bool) -> Any:
        x, guard = read.value, self.guard
        if varies and is_keys_and_values(x):
            guard.test("type({0}) is tuple and len({0}) == 2", read)
            return tuple(self._of_any_length(guard.read(f"{{}}[{i}]", read), 2) for i in range(2))
        is_ours = type(x).__module__ == masks.__name__
        if isinstance(x, mx.array) and (is_ours or (varies and type(x) is mx.array)):
            if varies:
                return self._of_any_length(read, x.ndim - 1, is_mask=True)
            guard.kind(read)
            return self.held(read, self.tape.symbol(x.shape, x.dtype, is_mask=True))
        found = self.stand_in(read)
        if type(found) is Symbol:
            if found.node.varies:
                raise Unfamiliar(_TWICE)
            found.node.is_shared = False
            self._arguments[found.node] = found
            if x.size <= _MOST_READABLE and mx.issubdtype(x.dtype, mx.integer):
                found.node.blank = copy.copy(x)
                pin = lambda: guard.test("{}.tolist() == {}", read, x.tolist())  # noqa: E731
                found.node.pins = frozenset([pin])
        if is_cache(x) and not self._cache:
            self._cache = read, self.node_of(found)
            self._is_padded = guard.test("'left_padding' in getattr({}, '__dict__', ())", read)
        return found

    def _of_any_length(self, read: Read, axis: int, is_mask: bool = False) -> Symbol:
        x = read.value
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        self.guard.kind(read)
        facts = f"({{0}}.shape[:{axis}], {{0}}.shape[{axis + 1}:], {{0}}.ndim, {{0}}.dtype)"
        self.guard.test(facts + " == {1}", read, (before, after, x.ndim, x.dtype))
        shape = (*before, self.tape.length, *after)
        if id(x) not in self._known:
            symbol = self.tape.symbol(shape, x.dtype, varies=True, is_mask=is_mask)
            self._known[id(x)] = read, self.held(read, symbol)
        if (found := self.stand_in(read)).node.blank.shape != shape:
            raise Unfamiliar(_TWICE)
        return found

    def write_back(self) -> None:
        """`x += y` changes the caller's array."""
        for node, symbol in self._arguments.items():
            if symbol.node is not node:
                if _described(symbol.node.blank) != _described(node.blank):
                    raise Unfamiliar("it changes its input's shape or dtype")
                self.tape.call(_overwrite, [node, symbol], {})
                symbol.node, self.compares_identities = node, True

    def cache_uses(self) -> tuple[Node | None, list[tuple[str, Node]]]:
        if self._answers and self._has_drawn:  # starting again would draw again
            raise Unfamiliar("it has both a cache and random numbers")
        return self._cache and self._cache[1], self._answers

    def finish(self) -> None:
        super().finish()
        if any(node.pins for node in self.inputs):  # an argument's graph would keep weights alive
            for node in (*self.inputs, *(x for step in self.tape.steps for x in step.outputs)):
                if node.blank is not None:
                    node.pins, node.blank = None, mx.zeros(node.blank.shape, node.blank.dtype)
        nodes = [node for node in self.inputs if node.blank is not None and not node.varies]
        reads = [self.guard.held_read(self.inputs[node]) for node in nodes]
        matcher = _matcher(tuple(_described(*(node.blank for node in nodes))))
        self.guard.test(f"{{}}.matches({'{}, ' * len(reads)})", matcher, *reads)

    def _is_the_cache(self, read: Read) -> bool:
        return self._cache is not None and read.value is self._cache[0].value

    def attribute(self, owner: Read, name: str) -> Any:
        if not self._is_the_cache(owner):
            return super().attribute(owner, name)
        if name not in ("offset", UPDATE):
            raise Unfamiliar(f"it reads its cache's {name}")
        return self._update if name == UPDATE else self._read_offset(owner)

    def _read_offset(self, cache: Read) -> Symbol:
        assert self._cache
        if not (found := self._offset):
            stored = inspect.getattr_static(cache.value, "offset", None)
            like = stored if type(stored) is mx.array else mx.array(0)
            facts = {"is_offset": not like.ndim, "is_shared": True}
            found = Node(), self.tape.symbol(like.shape, like.dtype, **facts)
            self.tape.call(read_offset, [self._cache[1]], {}, found[0], found[1].node)
            if type(stored) in (int, mx.array):
                lookups.has_attribute(self.guard, cache, "offset")
                self._offset = found
        self._answers.append(("offset", found[0]))
        return found[1]

    def _update(self, keys: Symbol, values: Symbol) -> tuple[Symbol, ...]:
        assert self._cache
        fetched = []
        for x in (keys, values):
            *rest, _, width = x.shape
            x.node.is_shared = True
            shape = (*rest, self.tape.length, width)
            fetched.append(self.tape.symbol(shape, x.dtype, varies=True, is_shared=True))
        self._answers.append((UPDATE, answer := Node()))
        nodes = [x.node for x in fetched]
        self.tape.call(update, [self._cache[1], keys, values], {}, answer, *nodes)
        self._offset = None
        return tuple(fetched)

    def call(self, callee: Read, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        value = callee.value
        if library.is_own(value, attention.ATTEND) and attention.is_helper(value):
            library.require_unmodified(self.guard, callee, attention.ATTEND)
            bound = inspect.signature(value).bind(*args, **kwargs)
            bound.apply_defaults()
            return self._attend(value, *bound.args)
        if value is mx.where and self._is_padded and args and not kwargs:
            args = _by_sequence(*args)
        elif library.is_draw(value):
            return self._draw(value, args, kwargs)
        elif value is distributed.sum_gradients and library.is_own(value, "sum_gradients"):
            self.guard.fix(callee)
            return self._share(*args, **kwargs)
        elif value is mx.distributed.all_sum and library.is_own(value, "all_sum"):
            return self._like(args[0], value, args, kwargs)
        elif self._is_learning and kind_of(value)[0]:
            return self._whole_layer(callee, args, kwargs)
        return super().call(callee, args, kwargs)

    def _like(self, like: Symbol, function: Any, args: Any, kwargs: Any) -> Symbol:
        result = self.tape.symbol(like.shape, like.dtype)
        self.tape.call(function, *mapped(self.node_of, (args, kwargs)), result.node)
        return result

    def _attend(self, helper: Any, q: Symbol, k: Symbol, v: Symbol, *others: Any) -> Symbol:
        cache, scale, mask, sinks = others
        if type(cache) is Proxy and not self._is_the_cache(parts(cache)[1]):
            raise Unfamiliar("it attends to a cache that it was not given")
        is_computed = type(mask) is Symbol and mask.node not in self.inputs
        if is_computed and mask.dtype != mx.bool_ and (cache is None or k.node.varies):
            # It may be more scores, as in latent attention, which only a graph shows.
            op = inspect.unwrap(getattr(mx.fast, attention.ATTEND))
            return self.tape.apply(op, (q, k, v), {"scale": scale, "mask": mask, "sinks": sinks})
        dtype = mx.result_type(*(x.node.blank for x in (q, k, v)))
        like = self.tape.symbol((*q.shape[:-1], v.node.blank.shape[-1]), dtype)
        q.node.is_shared = True  # the helper for quantized caches scales it in place
        function = functools.partial(attention.attend, helper)
        return self._like(like, function, (q, k, v, *others), {})

    def _draw(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Symbol:
        self._has_drawn = True
        like = Tape().apply(function, args, kwargs | {"key": _any_key(self.tape)})
        return self._like(like, function, args, kwargs)

    def _share(self, group: Proxy) -> Callable[[Symbol], Symbol]:
        """Layers that take one input keep sharing it, and so can share a launch."""

        def shared(x: Symbol) -> Symbol:
            if (key := (id(group), x.node)) not in self._shared:
                self._shared[key] = self._like(x, _with_summed_gradients, (group, x), {})
            return Symbol(self.tape, self._shared[key].node)

        return shared

    def _whole_layer(self, layer: Read, args: Sequence[Any], kwargs: dict[str, Any]) -> Symbol:
        """Its code is only vetted. A replay calls it, so that it takes no epilogue."""
        first = len(self.tape.steps)
        like = super().call(layer, args, kwargs)
        del self.tape.steps[first:]
        self._shared.clear()
        return self._like(like, called, (self.stand_in(layer), *args), kwargs)


def _by_sequence(mask: Any, scores: Any, *others: Any) -> tuple[Any, ...]:
    """A padded batch's mask has no axis for groups of heads, which some models forget."""
    if type(mask) is type(scores) is Symbol and mask.node.is_mask:
        shape, rank = mask.node.blank.shape, scores.ndim
        if len(shape) == 4 and rank == 5 and shape[:2] == (len(scores.node.blank), 1):
            mask = mask.tape.apply(mx.expand_dims, (mask, 1), {})
    return mask, scores, *others


def _any_key(tape: Tape) -> Symbol:
    return tape.symbol((2,), mx.uint32)


def _described(*arrays: mx.array) -> list[Any]:
    return [(x.shape, x.dtype) for x in arrays]


class _Matcher:
    """MLX compares shapes and dtypes several times as fast as Python does.

    It also keeps every combination that it has met, so now and then this starts afresh.
    """

    def __init__(self, expected: tuple[Any, ...]) -> None:
        self._expected = expected
        self._renew()

    def _renew(self) -> None:
        self._misses, compare = 0, weakref.WeakMethod(self._compare)
        self.matches = compiled(lambda *arrays: compare()(*arrays))  # type: ignore[misc]

    def _compare(self, *arrays: mx.array) -> bool:
        if tuple(_described(*arrays)) == self._expected:
            return True
        self._misses += 1
        if self._misses > _MOST_MISSES:
            self._renew()
        return False


_matcher = functools.lru_cache(maxsize=256)(_Matcher)


def read_offset(cache: Any) -> tuple[Any, Any]:
    """The answer is the offset, and a copy if it is an array, which an update may change."""
    if type(offset := cache.offset) is int:
        return (offset, None), _as_array(offset)
    return (offset, offset.__copy__() if type(offset) is mx.array else None), offset


_as_array = functools.lru_cache(maxsize=8)(mx.array)


def update(cache: Any, keys: mx.array, values: mx.array) -> tuple[Any, ...]:
    answer = keys, values = cache.update_and_fetch(keys, values)
    return answer, keys, values


def _with_summed_gradients(group: Any, x: mx.array) -> mx.array:
    return distributed.sum_gradients(group)(x)


def _overwrite(x: mx.array, new: mx.array) -> tuple[()]:
    x[...] = new
    return ()
