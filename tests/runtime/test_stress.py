"""Many threads, many lengths, and source text that is odd but valid."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlx_steelkit as sk
from mlx_steelkit.runtime import routing
from tests.support.machines import a_hopper


def test_each_thread_keeps_its_own_policy_chip_and_stream():
    settings = [(chip, policy) for chip in ("m3-max", "m5-max") for policy in ("kit", "stock")]
    together = threading.Barrier(len(settings), timeout=600)

    def work(number):
        chip, policy = settings[number]
        with mx.stream(mx.new_stream(mx.cpu)), sk.simulate(chip) as run, sk.policy(policy):
            together.wait()
            for step in range(8):
                x = mx.full((40, 32), number + step, mx.float16)
                y = sk.linear(x, mx.ones_like(x), epilogue=lambda y, step=step: y - 32 * step)
                q = mx.broadcast_to(x, (1, 1, 40, 32))
                out = sk.scaled_dot_product_attention(q, q, q, scale=0.0)
                assert (y == 32 * number).all() and mx.allclose(out, q, rtol=2e-3)
        return [launch.plan.layer for launch in run.launches]

    with ThreadPoolExecutor(len(settings)) as pool:
        layers = list(pool.map(work, range(len(settings))))
    assert layers == [["steel"] * 16, [], ["nax"] * 16, []]


def test_a_block_mask_serves_a_thread_while_anothers_call_is_still_lazy():
    def attend():
        q = mx.zeros((1, 1, 256, 64), mx.bfloat16)
        with mx.stream(mx.cpu), sk.policy("kit"):
            return sk.flex_attention(q, q, q, block_mask=blocks)

    with a_hopper(), ThreadPoolExecutor(1) as other:
        blocks = sk.create_block_mask(lambda b, h, q, k: q >= k, None, None, 256, 256)
        mx.eval(blocks.kinds)
        other.submit(attend).result()
        assert not attend().any()


def test_threads_take_turns_at_first_use_and_share_its_verdicts(monkeypatch):
    log, together = [], threading.Barrier(2, timeout=600)

    def slow(name, verdict):
        def step(*_):
            log.append(name)
            time.sleep(0.1)
            log.append("done")
            return verdict

        return step

    def work(_):
        x = mx.zeros((256, 256), mx.bfloat16)
        with mx.stream(mx.cpu), sk.policy("auto"):
            together.wait()
            sk.linear(x, x)

    monkeypatch.setattr(routing, "compile_ahead", list)
    monkeypatch.setattr(routing, "check", slow("check", None))
    monkeypatch.setattr(routing, "_race", slow("time", {"kit_us": 1, "stock_us": 2}))
    with a_hopper(), ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    assert log == ["check", "done", "time", "done"]


@pytest.mark.sweep
@pytest.mark.parametrize("chip", ["m5-max", "h100"])
def test_ten_thousand_lengths_share_a_few_kernels_and_leave_nothing_behind(chip):
    w = mx.zeros((1024, 1024), mx.bfloat16)

    def step(length):
        x = mx.broadcast_to(w[0], (length, 1024))
        cache = x.reshape(1, 8, length, 128)
        sk.linear(x, w, epilogue=nn.silu)
        for q in (cache, cache[:, :, :1]):
            sk.scaled_dot_product_attention(q, cache, cache, scale=1.0, mask="causal")

    def objects_after(lengths):
        for length in lengths:
            for plan in sk.explain(step, length, chip=chip):
                kernels.update(plan.kernels)
        gc.collect()
        return len(gc.get_objects())

    kernels = set()
    with sk.policy("kit"):
        full, later = objects_after(range(1, 7501)), objects_after(range(7501, 10001))
    assert len(kernels) <= 32
    assert later - full < 500


# What the simulator rewrites or refuses, were it code.
_WORDS = ["threadgroup float x[4];", "double", "goto", "1.0", "[[kernel]]", "#include <no>", "{"]
_ODD = ["é", "→", "\t", "'", "//", "??/ "]
_text = st.lists(st.sampled_from(_WORDS + _ODD), max_size=4).map(" ".join)
_newline = st.sampled_from(["\n", "\r\n"])
_filler = st.one_of(
    _newline,
    st.builds("\\{}".format, _newline),
    st.builds('/* {} " {}*/'.format, _text, _newline),
    st.builds("// {} /* .{}".format, _text, _newline),
    st.builds("// {} \\{} not code{}".format, _text, _newline, _newline),
)
_SOURCE = """
    threadgroup float shared [ 4 ] ; uint i = thread_position_in_grid . x ;
    shared [ i ] = twice ( x [ i ] ) + 0.5 ; threadgroup_barrier ( mem_flags :: mem_threadgroup ) ;
    out [ i ] = shared [ 3 - i ] ;
"""


@given(st.data(), st.sampled_from(["", "\ufeff"]), _text)
def test_comments_strings_and_line_ends_change_nothing(data, mark, quoted):
    source = "".join(f"{token} {data.draw(_filler)} " for token in _SOURCE.split())
    header = f'{mark}static_assert(true, "{quoted} \\" /*");{data.draw(_filler)}\n'
    header += "float twice(float v) { return 2 * v; }"
    shape = {"grid": (4, 1, 1), "threadgroup": (4, 1, 1), "output_shapes": [(4,)]}
    with sk.simulate():
        kernel = sk.kernel("odd", ["x"], ["out"], source, header)
        (out,) = kernel(inputs=[mx.arange(8.0)], output_dtypes=[mx.float32], **shape)
    assert out.tolist() == [6.5, 4.5, 2.5, 0.5]
