"""What first use spends, what it shares, and what it says."""

import gc
import itertools
import logging
import threading
from dataclasses import replace
from random import Random
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.families.attention import catalogue, samples
from mlx_steelkit.families.attention.flex.functions import ScoreTrace, bind
from mlx_steelkit.families.gemm import trials
from mlx_steelkit.families.gemm.examples import problem
from mlx_steelkit.runtime import budget, routing, timing, waiting
from mlx_steelkit.runtime.plan import footprint
from mlx_steelkit.runtime.registry import family_of
from mlx_steelkit.runtime.samples import repeating
from tests.support.harness import normal
from tests.support.machines import a_mac, kit_wins

Q4 = Format("affine", 4, 64)


def plan_for(posed, chip):
    return family_of(posed).plans(posed, parse_chip(chip))[0]


def linear(rows, n=4096, k=4096):
    return problem("linear", (rows, n, k), "bfloat16", format=Q4)


def attention(queries, keys, format=None, **options):
    return catalogue.example((queries, keys, 128), "bfloat16", format, **options)


def shares_a_timing(chip, *problems):
    return len({routing._timing_key(plan_for(each, chip)) for each in problems}) == 1


def test_problems_that_fill_the_chip_share_a_timing():
    assert shares_a_timing("m3-max", linear(500), linear(2047), linear(900, 4096, 14336))
    assert shares_a_timing("m1", attention(300, 300), attention(2000, 9000))
    assert not shares_a_timing("m3-max", linear(1), linear(1, 128256))
    assert not shares_a_timing("m3-max", linear(9001), linear(9001, 4096, 128))
    assert not shares_a_timing("h100", linear(2000), linear(4000))


def random_problem(random):
    def size(most, step=1):
        return step * round(2 ** random.uniform(0, most))

    if random.random() < 0.3:
        queries = size(17)
        options = {"causal": random.random() < 0.5, "softcap": random.choice([0.0, 30.0])}
        return attention(queries, queries + size(17), random.choice([None, Q4]), **options)
    op = random.choice(["linear", "gated_linear", "matmul", "gather_qmm", "segmented_mm"])
    format = random.choice([None, Q4]) if "linear" in op else None
    batch = () if "linear" in op else (size(7),)
    return problem(op, (*batch, size(14), size(14), size(9, 64)), "float16", format=format)


@pytest.mark.sweep(keep=["m5-max"])
@pytest.mark.parametrize("chip", ["m1", "m2-ultra", "m5-max", "h100"])
def test_a_trial_runs_the_plans_own_kernel_within_its_budgets(chip):
    random, shrunk = Random(chip), 0
    for _ in range(60):
        posed = random_problem(random)
        if family_of(posed).why_unsupported(posed, parse_chip(chip)):
            continue
        plan = plan_for(posed, chip)
        module = trials if posed.split_axis == "K" else samples
        small = module.bounded(plan, budget.most_work(plan.chip))
        shrunk += small != posed
        assert footprint(small) <= budget.MEMORY / 2, posed
        assert footprint(small) + module.scratch(small) <= budget.MEMORY, posed
        assert small.flops <= 4 * budget.most_work(plan.chip), posed
        if footprint(posed) < 2**31:  # or else its kernel may loop over tiles
            assert replace(plan, problem=small).source == plan.source, posed
    assert shrunk > 10


@pytest.mark.parametrize("chip", ["m2-ultra", "m5-max", "h100"])
@pytest.mark.parametrize("goal", ["result", "keys"])
def test_every_query_of_a_trial_still_sees_a_key(chip, goal):
    for length, heads in itertools.product((500, 3499, 16384), (1, 4, 8)):
        posed = replace(attention(length, length, heads=heads, kv_heads=1, causal=True), goal=goal)
        plan = plan_for(posed, chip)
        small = samples.bounded(plan, budget.most_work(plan.chip))
        assert not small.blind, posed
        assert footprint(small) + samples.scratch(small) <= budget.MEMORY, posed


def test_an_operand_may_have_more_elements_than_an_axis_can():
    for shape in ((256, 4096, 2048), (1, 3, 2**30)):
        assert repeating(np.ones, shape, "bfloat16").shape == shape


def with_a_table(posed):
    table = mx.zeros((32, posed.queries, posed.keys))
    score = bind("", ScoreTrace, lambda s, b, h, i, j, t: s + t[h, i, j], [table], mx.array([0]))
    return replace(posed, score_mod=score.function)


GIANTS = {
    "quantized": lambda: problem("linear", (1, 2**17, 2**15), "float32", format=Q4),
    "gated": lambda: problem("gated_linear", (2, 2**15, 2**15), "float32", format=Q4),
    "wide result": lambda: replace(
        problem("matmul", (1, 2**16, 2**16), "float16"), out_dtype="float32"
    ),
    "scores": lambda: replace(
        attention(8192, 8192, softcap=9.0), dtype="float32", dim=8, value_dim=8
    ),
    "quantized cache": lambda: replace(attention(1, 2**20, Q4), dtype="float32"),
    "table": lambda: with_a_table(
        replace(attention(4096, 4096), dtype="float32", dim=8, value_dim=8)
    ),
}


@pytest.mark.sweep(keep=["scores"])
@pytest.mark.parametrize("name", GIANTS)
def test_a_timings_real_peak_is_within_the_budget(name, monkeypatch):
    """Both contestants are stock, which takes the more memory."""
    monkeypatch.setattr(budget, "MEMORY", most := 2**25)
    monkeypatch.setattr(
        routing, "executor", lambda plan: family_of(plan.problem).stock(plan.problem)
    )
    in_turns = timing.in_turns
    monkeypatch.setattr(timing, "in_turns", lambda *xs, **ys: in_turns(*xs, **ys, rounds=1))
    with mx.stream(mx.cpu):
        plan = plan_for(GIANTS[name](), "m3-max")
        mx.synchronize(), mx.reset_peak_memory()
        before = mx.get_active_memory()
        routing._race(plan)
    assert most / 32 < mx.get_peak_memory() - before <= most


@pytest.mark.parametrize(("slower", "rounds"), [([5, 5], 3), ([5, 2], 7)])
def test_a_timing_stops_once_the_winner_is_clear(slower, rounds):
    now, made = [0], []

    def taking(seconds):
        def function(x):
            made.append(x)
            now[0] += next(seconds)
            return x

        return function

    functions = {"a": taking(itertools.cycle([1, 3])), "b": taking(itertools.cycle(slower))}
    with mock.patch.object(timing.time, "perf_counter", lambda: now[0]):
        times = timing.in_turns(functions, [[mx.zeros(1)]], calls=1, until_clear=True)
    assert len(made) == 2 * (1 + rounds) and times["a"] == 3


def test_visible_scores_are_those_of_the_mask():
    for queries, keys, causal, window in itertools.product((1, 5, 9), (1, 7), (0, 1), (0, 1, 3)):
        posed = attention(queries, keys, heads=1, causal=bool(causal), window=window)
        gaps = [i + keys - queries - j for i in range(queries) for j in range(keys)]
        seen = [(gap >= 0 or not causal) and (abs(gap) < window or not window) for gap in gaps]
        assert posed.visible_scores == sum(seen)


@pytest.fixture
def warnings_logged(caplog, monkeypatch):
    monkeypatch.setattr(waiting, "_wait", waiting._Wait())
    caplog.set_level(logging.INFO, "mlx_steelkit")
    return lambda: [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]


def test_a_long_wait_is_announced_once_while_it_lasts(warnings_logged, monkeypatch):
    monkeypatch.setattr(waiting, "PATIENCE_SECONDS", 0.2)
    heard = threading.Event()
    monkeypatch.setattr(
        waiting._log, "filters", [lambda x: x.levelname == "INFO" or not heard.set()]
    )
    with waiting.announced("compiling"):
        assert heard.wait(30)
    with mock.patch.object(waiting, "PATIENCE_SECONDS", 60), waiting.announced("timing"):
        assert waiting._wait.is_told
    (message,) = warnings_logged()
    assert "is compiling" in message and "once" in message


def test_the_announcing_thread_collects_no_garbage(warnings_logged, monkeypatch):
    """A compiled function that it freed would leave its graph for the next one at that address."""
    monkeypatch.setattr(waiting, "PATIENCE_SECONDS", 0)
    heard, collectors = threading.Event(), set()

    def allocate(record):
        if record.levelname == "WARNING":
            _ = [[] for _ in range(10 * gc.get_threshold()[0])]
            heard.set()
        return True

    monkeypatch.setattr(waiting._log, "filters", [allocate])
    gc.callbacks.append(lambda *_: collectors.add(threading.get_ident()))
    try:
        with waiting.announced("compiling"):
            assert heard.wait(30)
    finally:
        gc.callbacks.pop()
    assert collectors <= {threading.get_ident()} and gc.isenabled()


def test_a_short_wait_only_logs_its_steps(warnings_logged, caplog, monkeypatch):
    monkeypatch.setattr(waiting, "PATIENCE_SECONDS", 600)
    x, w = normal((70, 40), mx.bfloat16), normal((90, 40), mx.bfloat16)
    with a_mac(), kit_wins():
        sk.linear(x, w), sk.linear(x[:69], w)
    assert not warnings_logged()
    assert [text.split()[0] for text in caplog.messages] == ["compiling", "timing"]
