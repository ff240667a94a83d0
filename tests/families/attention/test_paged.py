"""sk.paged_attention, against float64 on each sequence alone."""

from dataclasses import replace
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given as drawn
from hypothesis import strategies as st

import mlx_steelkit as sk
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.families.attention import ragged
from tests.support.attention_cases import (
    LAYOUTS,
    PLAIN,
    Q4,
    Q8,
    decoding_layers,
    each_layer,
    every_layer,
    form,
    laid_out,
    on_stock,
)
from tests.support.harness import GPU, needs_gpu, on, require_buffer, seeded, sparse
from tests.support.machines import a_mac, edited_header
from tests.support.ragged_cases import each_part, served

GROUPED = replace(PLAIN, heads=8, kv_heads=2)
RICH = replace(form("float16", 72, 40, softcap=5.0, sinks=True, has_lse=True), heads=3, kv_heads=1)
CODED = replace(GROUPED, key_format=Q4, value_format=Q8)
WIDE = replace(form("bfloat16", 128), heads=4, kv_heads=1)

DECODING = [(1, 1), (1, 1300), (1, 0), (1, 16), (1, 17), (1, 333)]
FEW = [(3, 700), (0, 40), (1, 0), (5, 5), (4, 2), (2, 97)]
MIXED = [(1, 300), (290, 333), (0, 9), (37, 20), (1, 0), (70, 70)]


def attend(target, case, **changes):
    """On stock if `target` is None. Returns the result and the plan."""
    with target.kit() if target else on_stock() as plans:
        result = sk.paged_attention(**case.given | changes)
        mx.eval(result)
    (plan,) = plans
    if target:
        layer = "nax" if target.chip.why_no_nax is None and plan.loop == "flash" else "steel"
        assert plan.layer == ("hopper" if target.chip.is_hopper else layer)
        assert plan.kernel.startswith("paged_attention")
    return result, plan


def assert_right(target, case, **changes):
    result, plan = attend(target, case, **changes)
    case.check(result, [plan])
    return plan


def lengths(most):
    return st.integers(0, 40) | st.integers(0, most)


windows = st.just(0) | st.integers(1, 200)


@decoding_layers
def test_decoding_has_no_limit_on_how_uneven_a_batch_is(target):
    @seeded("decoding")
    @drawn(st.lists(lengths(700), min_size=1, max_size=40), windows, st.integers(0, 2))
    def holds(keys, window, shared):
        sequences = [(1, n) for n in (*keys[:6], 1100, *(n % 50 for n in keys[6:]))]
        case = served(replace(GROUPED, window=window), 16, sequences, shared)
        assert assert_right(target, case).loop == "decode"

    holds()


@pytest.mark.sweep
@every_layer
def test_prompts_and_decoding_share_a_call(target):
    sequence = st.tuples(st.integers(0, 2) | st.integers(0, 70), lengths(150))

    @seeded("mixed")
    @drawn(st.lists(sequence, max_size=3), st.integers(0, 3), windows, st.integers(0, 2))
    def holds(sequences, place, window, shared):
        sequences.insert(place, (261 if target.chip.is_hopper else 37, 150))
        problem = replace(GROUPED, heads=4, window=window)
        assert assert_right(target, served(problem, 16, sequences, shared)).loop == "flash"

    holds()


@pytest.mark.sweep
@each_layer
@pytest.mark.parametrize(
    ("problem", "size", "sequences"),
    [
        pytest.param(replace(RICH, window=21), 48, MIXED, id="options-mixed"),
        pytest.param(CODED, 256, MIXED, id="quantized-mixed"),
        pytest.param(replace(WIDE, window=150), 64, MIXED, id="wide-mixed"),
        pytest.param(GROUPED, 16, [(9, 2100)], id="split-prompt"),
    ],
)
def test_kinds_of_prompt(target, problem, size, sequences):
    assert_right(target, served(problem, size, sequences))


@pytest.mark.sweep
@decoding_layers
@pytest.mark.parametrize(
    ("problem", "size", "sequences"),
    [
        pytest.param(replace(RICH, window=600), 48, FEW, id="options-few"),
        pytest.param(replace(RICH, window=21), 256, DECODING, id="options-decoding"),
        pytest.param(CODED, 16, DECODING, id="quantized-decoding"),
        pytest.param(replace(CODED, window=50), 32, FEW, id="quantized-few"),
        pytest.param(replace(WIDE, key_format=Format("mxfp8", 8, 32)), 16, DECODING, id="mxfp8"),
    ],
)
def test_kinds_of_decoding(target, problem, size, sequences):
    assert assert_right(target, served(problem, size, sequences)).loop == "decode"


@pytest.mark.parametrize("problem", [GROUPED, replace(RICH, window=21), CODED], ids=str)
@pytest.mark.parametrize("sequences", [DECODING, FEW, MIXED], ids=["decoding", "few", "mixed"])
def test_the_stock_route(problem, sequences):
    assert_right(None, served(problem, 24, sequences, shared=1))


@pytest.mark.sweep
@each_layer
@pytest.mark.parametrize("sequences", [DECODING, MIXED[2:]], ids=["decoding", "mixed"])
def test_pages_and_tables_may_have_any_strides(target, sequences):
    case = served(GROUPED, 16, sequences)
    tables = {
        "block_tables": mx.contiguous(case.given["block_tables"].T).T,
        "lengths": mx.repeat(case.given["lengths"], 2)[::2],
        "q": mx.contiguous(case.given["q"].swapaxes(0, 1)).swapaxes(0, 1),
    }
    for layout in LAYOUTS.keys() - {"contiguous"}:
        pools = {name: laid_out(case.given[name], layout) for name in ("k_pages", "v_pages")}
        assert_right(target, case, **pools, **tables)


routes = pytest.mark.parametrize(
    "target",
    [
        pytest.param(None, id="stock"),
        *on("m3-max").args[1],
    ],
)


@pytest.mark.sweep(keep=["past the pool-decoding-m3", "wraps.*mixed-stock"])
@routes
@pytest.mark.parametrize("sequences", [DECODING, MIXED[2:]], ids=["decoding", "mixed"])
@pytest.mark.parametrize("fault", ["negative", "past the pool", "wraps in 32 bits", "too long"])
def test_a_missing_page_gives_only_its_own_sequence_nan(target, sequences, fault):
    case = served(GROUPED, 16, sequences)
    tables, lengths = (np.array(case.given[x], np.int64) for x in ("block_tables", "lengths"))
    last = (lengths[-1] - 1) // 16  # in a prompt, only the last few queries see this page
    if fault == "too long":
        lengths[-1] += 2**32
    else:
        pages = {"negative": -1, "past the pool": len(case.given["k_pages"])}
        tables[-1, last] = pages.get(fault, tables[-1, last] + 2**32)
    out, plan = attend(target, case, block_tables=mx.array(tables), lengths=mx.array(lengths))
    assert mx.isnan(out[case.alone[-1][0]]).all()
    case.check(out, [plan], skipped=[len(sequences) - 1])


@pytest.mark.sweep(keep=["stock"])
@routes
def test_tokens_of_no_sequence_give_zeros(target):
    case = served(GROUPED, 16, [(3, 50), (40, 60), (2, 33), (30, 90)])
    out, plan = attend(target, case, query_starts=mx.array([3, -1, 43, 45, 0]))
    assert not out[:3].any() and not out[45:].any()
    case.check(out, [plan], skipped=[0, 1, 3])
    again, _ = attend(target, case, query_starts=mx.array([3, 3, 43, 45, 45]))
    assert mx.array_equal(out, again, equal_nan=True)


@pytest.mark.sweep
@decoding_layers
def test_no_tables_lead_out_of_bounds(target):
    """The simulator faults on a stray access, a race or an unwritten result. Stock agrees."""
    case = served(GROUPED, 16, [(13, 64)] * 4)
    pools = {name: mx.nan_to_num(case.given[name]) for name in ("k_pages", "v_pages")}
    wild = st.sampled_from([-(2**31), -1, 2**31 - 1, 2**29])

    def numbers(count, most):
        usual = st.integers(0, most)
        return st.lists(usual | usual | usual | wild, min_size=count, max_size=count).map(mx.array)

    @seeded("bounds")
    @drawn(numbers(8, 16), numbers(4, 36), numbers(5, 55), windows)
    def holds(tables, lengths, starts, window):
        changes = {"block_tables": tables.reshape(4, 2), "lengths": lengths, "query_starts": starts}
        changes |= pools | {"window_size": window or None}
        (kit, _), (stock, _) = (attend(route, case, **changes) for route in (target, None))
        assert mx.allclose(kit, stock, 2**-5, 2**-4, equal_nan=True)

    holds()


@pytest.mark.sweep
@each_layer
@pytest.mark.parametrize(
    "sequences", [[(1, 40), (1, 1100)], [(70, 90)]], ids=["decoding", "prompt"]
)
def test_a_pool_past_2_to_the_31_elements(target, sequences):
    case = served(GROUPED, 16, sequences)
    (used, *page), pages = case.given["k_pages"].shape, 2**32 // (16 * 2 * 64) + 100
    pools = {}
    for name in ("k_pages", "v_pages"):
        if target.name == "gpu":
            require_buffer(2**33)
            pools[name] = mx.pad(case.given[name], [(pages - used, 0), *[(0, 0)] * 3])
        else:
            pool = sparse((pages, 16 * 2 * 64), case.given[name].flatten(1))
            pools[name] = pool.reshape(pages, *page)
    assert pools["k_pages"].size > 2**32
    tables = case.given["block_tables"].astype(mx.int64) + (pages - used)
    assert_right(target, case, **pools, block_tables=tables)


def test_work_follows_the_real_lengths():
    """One long sequence among short ones takes nearly all of the splits."""
    case = served(GROUPED, 16, [(1, 20)] * 7 + [(1, 4000)])
    with sk.simulate("m1") as run:
        sk.paged_attention(**case.given)
    _, attention, _ = run.launches
    live = 2 * 64 * 2 * sum(case.given["lengths"].tolist())
    assert attention.counters.buffers["k"][0] < 1.1 * live
    row_bytes = 8 * (64 + 4) * 4
    splits = attention.counters.buffers["partials"][1] // row_bytes - 7
    assert splits >= 6 * attention.plan.parts > 6


def test_scratch_does_not_grow_with_the_pool():
    def plan(pages):
        pool = mx.broadcast_to(mx.zeros((), mx.bfloat16), (pages, 16, 2, 64))
        given = served(GROUPED, 16, DECODING).given | {"k_pages": pool, "v_pages": pool}
        return sk.explain(lambda: sk.paged_attention(**given), chip="m3-max")[0]

    small, large = plan(200), plan(2**24)
    assert small.kernel == large.kernel == "paged_attention_decode_split"
    assert ragged.room(small) == ragged.room(large)


@pytest.mark.sweep
def test_no_timing_sends_pages_to_stock():
    """A server's pool leaves little memory for a trial, and less for gathering every table."""
    case = served(GROUPED, 16, DECODING)
    full = mock.patch("mlx_steelkit.runtime.timing.in_turns", side_effect=RuntimeError("no memory"))
    with a_mac(), full, sk.policy("auto"):
        out = sk.paged_attention(**case.given)
        (plan,) = sk.explain(lambda: sk.paged_attention(**case.given))
    assert plan.kernel == "paged_attention_decode_split" and plan.layer == "steel"
    case.check(out, [plan])


@pytest.mark.sweep
def test_first_use_refuses_a_wrong_page_lookup():
    case = served(GROUPED, 16, DECODING)
    wrong = edited_header("attn/pages.h", "table[key / PageSize]", "table[key / PageSize / 2]")
    with a_mac(), wrong, sk.policy("auto"), pytest.warns(sk.FallbackWarning):
        out = sk.paged_attention(**case.given)
        plans = sk.explain(lambda: sk.paged_attention(**case.given))
    assert plans[0].layer == "stock"
    case.check(out, plans)


@routes
def test_derivatives_are_refused(target):
    given = served(GROUPED, 16, DECODING).given
    q = given.pop("q")

    def total(q):
        return sk.paged_attention(q, **given).sum()

    for transform in (mx.grad(total), lambda q: mx.jvp(total, [q], [q])):
        with (
            target.kit() if target else on_stock(),
            pytest.raises(sk.UnsupportedError, match="infer"),
        ):
            transform(q)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "target", [pytest.param(None, id="stock"), pytest.param(GPU, id="gpu", marks=needs_gpu)]
)
def test_compile_and_vmap(target):
    case = served(GROUPED, 16, FEW)
    given = dict(case.given)
    q, lengths = given.pop("q"), given.pop("lengths")

    def function(q, lengths):
        return sk.paged_attention(q, lengths=lengths, **given)

    with target.kit() if target else on_stock() as plans:
        compiled = mx.compile(function)
        assert not compiled(q, 0 * lengths).any()
        case.check(compiled(q, lengths), plans)
        mapped = mx.vmap(function, (None, 0))(q, mx.stack([0 * lengths, lengths]))
    assert not mapped[0].any()
    case.check(mapped[1], plans)


@pytest.mark.parametrize("empty", ["tokens", "sequences", "pages", "table"])
def test_empty_arrays(empty):
    given = served(GROUPED, 16, [(2, 0), (3, 0)]).given
    cuts = {
        "tokens": {"q": np.s_[:0]},
        "sequences": {"block_tables": np.s_[:0], "lengths": np.s_[:0], "query_starts": np.s_[:1]},
        "pages": {"k_pages": np.s_[:0], "v_pages": np.s_[:0]},
        "table": {"block_tables": np.s_[:, :0]},
    }
    given |= {name: given[name][cut] for name, cut in cuts[empty].items()}
    with sk.simulate():
        out = sk.paged_attention(**given)
    assert out.shape == given["q"].shape and not out.any()


def test_values_of_no_width_still_give_the_lse():
    given = served(replace(GROUPED, has_lse=True), 16, FEW).given
    _, expected = sk.paged_attention(**given)
    out, lse = sk.paged_attention(**given | {"v_pages": given["v_pages"][..., :0]})
    assert out.shape == (*lse.shape, 0) and mx.allclose(lse, expected, 1e-2, 1e-2)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda x: x[None], ValueError, "q must have three axes"),
        ("q", lambda x: x[1:], ValueError, "one row for each of the 6 sequences"),
        ("q", lambda x: x[:, :3], ValueError, "multiple of those of k_pages"),
        ("q", lambda x: x[..., :8], ValueError, "one head dim, not 8 and 64"),
        ("q", lambda x: x.astype(mx.float32), ValueError, "k_pages is bfloat16 and q is float32"),
        ("k_pages", lambda x: x[0], ValueError, "k_pages must have four axes"),
        ("v_pages", lambda x: x[1:], ValueError, "the same pages, page size and heads"),
        ("block_tables", lambda x: x[0], ValueError, "block_tables must have two axes"),
        ("block_tables", lambda x: x * 1.0, ValueError, "block_tables must hold integers"),
        ("lengths", lambda x: x[1:], ValueError, r"lengths must .* \(6,\)"),
        ("lengths", lambda x: x.tolist(), TypeError, "lengths must be an mx.array, not list"),
        ("query_starts", lambda _: mx.arange(6), ValueError, r"query_starts must .* \(7,\)"),
        ("sinks", lambda _: mx.zeros(2, mx.bfloat16), ValueError, "sinks must have one entry"),
        ("window_size", lambda _: 0, ValueError, r"\[paged_attention\] window_size must"),
    ],
)
def test_bad_arguments_raise_at_the_call(name, change, error, message):
    given = served(GROUPED, 16, DECODING).given
    with pytest.raises(error, match=message):
        sk.paged_attention(**given | {name: change(given.get(name))})


def test_pages_that_no_kernel_takes_are_named():
    given = served(GROUPED, 24, DECODING).given
    odd = served(GROUPED, 16, DECODING).given
    odd |= {x: each_part(lambda y: y[..., :60], odd[x]) for x in ("q", "k_pages", "v_pages")}
    for arguments, message in ((given, "multiple of 16 keys, not 24"), (odd, "multiples of 8")):
        with sk.simulate(), sk.policy("kit"), pytest.raises(sk.UnsupportedError, match=message):
            sk.paged_attention(**arguments)
