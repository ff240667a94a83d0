"""MLX knows a compiled function by its address, which the next one may be given."""

import collections
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.quirks.lifetimes import release
from mlx_steelkit.core.quirks.replay import compiled
from mlx_steelkit.families.gemm import stock
from tests.support.machines import a_mac
from tests.support.processes import python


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
        return stock._tail(plan.problem, True)([y], [])[0, 0].item()

    with ThreadPoolExecutor(1) as other:
        for function, expected in [(mx.negative, -3), (mx.square, 9)] * 4:
            assert other.submit(through, function).result() == through(function) == expected
            stock._tail.cache_clear()


def test_a_freed_function_leaves_no_graph_in_any_thread():
    """A graph holds whatever its function returned besides arrays, and so can be counted."""
    mark = str(10**20)
    function = compiled(lambda x: (x + 1, mark))
    with ThreadPoolExecutor(1) as other:
        before = sys.getrefcount(mark)
        for size in (1, 2):
            other.submit(lambda size=size, f=function: f(mx.zeros(size))[0].size).result()
            function(mx.zeros(size))
        assert sys.getrefcount(mark) == before + 4
        del function
        other.submit(release).result()
        assert sys.getrefcount(mark) == before


_THREADS_THEN_EXIT = """
import sys, threading
import mlx.core as mx, mlx_steelkit as sk

def work():
    x = mx.ones((4, 4))
    gradient = mx.grad(lambda x: sk.linear(x, x, epilogue=mx.square).sum())(x)
    found.append((sk.matmul(x, x) + gradient)[0, 0].item())

mx.set_default_device(mx.cpu)
sys.setswitchinterval(60)  # so that a joined thread is still ending when Python exits
found, threads = [], [threading.Thread(target=work) for _ in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
assert found == [68] * 4
"""


@pytest.mark.parametrize("environment", [{}, {"MLX_DISABLE_COMPILE": "1"}], ids=str)
def test_a_program_may_exit_as_soon_as_its_threads_are_joined(environment):
    """Its user has compiled nothing, and so has no reason to call mx.clear_streams."""
    finished = python("-c", _THREADS_THEN_EXIT, **environment)
    assert finished.returncode == 0, finished.stderr


def test_a_stock_epilogue_keeps_no_graph_for_every_length(monkeypatch):
    shapes = collections.defaultdict(set)

    def noting(function):
        return lambda found, inputs: shapes[function].add(found[0].shape) or function(found, inputs)

    monkeypatch.setattr(stock, "compiled", noting)
    stock._tail.cache_clear()
    with a_mac(), sk.policy("stock"):
        for rows in range(1, 9):
            sk.linear(mx.zeros((rows, 8)), mx.zeros((8, 8)), epilogue=nn.relu)
    stock._tail.cache_clear()
    assert [len(each) for each in shapes.values()] == [1] * 8
