"""MLX knows a compiled function by its address, which the next one may be given."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx

import mlx_steelkit as sk
from mlx_steelkit.core.quirks.replay import compiled
from mlx_steelkit.families.gemm import stock


def of_zero(function):
    return function(mx.array(0)).item()


def wrong_results(compile):
    """Of many functions, each freed before the next is made, and each called in two threads."""
    wrong = 0
    with ThreadPoolExecutor(1) as other:
        for n in range(100):
            function = compile(lambda x, n=n: x + n)
            wrong += other.submit(of_zero, function).result() != n
            wrong += of_zero(function) != n
            del function
    return wrong


def test_mlx_replays_a_freed_functions_graph_in_another_thread():
    assert wrong_results(mx.compile) > 0


def test_the_kits_compile_never_does():
    assert wrong_results(compiled) == 0


def test_a_freed_stock_epilogue_is_never_replayed_in_another_thread():
    mx.eval(y := mx.full((4, 4), 3.0))

    def through(function):
        (plan,) = sk.explain(sk.matmul, y, y, epilogue=function)
        return stock._tail(plan.problem.without_sizes(), True)([y], [])[0, 0].item()

    with ThreadPoolExecutor(1) as other:
        for function, expected in [(mx.negative, -3), (mx.square, 9)] * 4:
            assert other.submit(through, function).result() == through(function) == expected
            stock._tail.cache_clear()
