"""Inputs that broke other attention kernels."""

import math

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from tests.support.attention_cases import (
    BOOLEAN,
    PLAIN,
    WITH_LSE,
    arguments,
    assert_right,
    attend,
    decoding_layers,
    each_layer,
    every_layer,
    form,
    laid_out,
    random_mask,
    sized,
)
from tests.support.attention_reference import Reference
from tests.support.formats import wide
from tests.support.harness import GPU, normal, require_buffer, sparse


def giant(target, shape, corner):
    if target is not GPU:
        return sparse(shape, corner)
    rows, width = corner.shape
    require_buffer(math.prod(shape) * corner.itemsize)
    return mx.pad(corner, [(shape[0] - rows, 0), (0, shape[1] - width)])


@pytest.mark.sweep
@each_layer
def test_mask_offset_past_2_to_the_31(target):
    """The simulator runs the first threadgroup, which has the last rows."""
    length, rows = 46400, 32
    given = arguments(sized(WITH_LSE, 1, 1, 1, length, length))
    last = random_mask((64, length), "bool")
    mask = giant(target, (length, length), last)
    (out, lse), _ = attend(
        target, given | {"mask": mask}, True, checked=False, threadgroups=lambda _: [(0, 0, 0)]
    )
    reference = Reference(**given | {"q": given["q"][:, :, -rows:], "mask": last[-rows:]})
    reference.check((out[:, :, -rows:], lse[:, :, -rows:]))


@each_layer
@pytest.mark.parametrize("queries", [1, 65])
def test_key_offset_past_2_to_the_31(target, queries):
    given = arguments(sized(WITH_LSE, 1, 1, 1, queries, 18))
    both = giant(target, (18, 2**27), mx.concatenate([given["k"], given["v"]], 3)[0, 0])
    k, v = both[None, None, :, :64], both[None, None, :, 64:128]
    result, _ = attend(target, given | {"k": k, "v": v}, return_lse=True)
    Reference(**given).check(result)


@pytest.mark.sweep
@each_layer
def test_lengths_past_2_to_the_16(target):
    assert_right(target, sized(WITH_LSE, 1, 1, 1, 65, 70001, causal=True, window=100))


@pytest.mark.sweep(keep=["boolean"])
@decoding_layers
@pytest.mark.parametrize("hidden", [False, -np.inf], ids=["boolean", "added"])
def test_a_row_with_no_visible_key_is_zero(target, hidden):
    given = arguments(sized(form("float16", 2), 1, 1, 1, 4, 4))
    mask = np.full((4, 4), True if hidden is False else np.float16(0))
    mask[1] = hidden
    given["mask"] = mx.array(mask)
    (out, lse), _ = attend(target, given, return_lse=True)
    assert out[0, 0, 1].tolist() == [0, 0] and lse[0, 0, 1].item() == -np.inf
    Reference(**given).check((out, lse))


@pytest.mark.sweep(keep=["m3-max"])
@every_layer
def test_no_row_has_a_visible_key(target):
    given = arguments(sized(BOOLEAN, 1, 2, 1, 70, 40)) | {"mask": mx.array(False)}
    (out, lse), _ = attend(target, given, return_lse=True)
    assert not wide(out).any() and (wide(lse) == -np.inf).all()


@pytest.mark.sweep
@decoding_layers
def test_each_batch_decodes_as_if_alone(target):
    given = arguments(sized(form("bfloat16", 128), 2, 32, 4, 1, 8192))
    out, plan = attend(target, given, checked=False)
    assert plan.kernel == "attention_decode_split"
    # With no mask, a group's heads are as so many queries.
    Reference(**given | {"q": given["q"].reshape(2, 4, 8, 128)}).check(out.reshape(2, 4, 8, 128))


@pytest.mark.sweep(keep=["1-m3-max", "70-m3-max", "70-m5-max"])
@every_layer
@pytest.mark.parametrize("queries", [1, 6, 70])
def test_nothing_past_a_causal_tail_is_read(target, queries):
    problem = sized(PLAIN, 1, 2, 2, queries, 382, causal=True)
    given = arguments(problem)
    assert_right(target, problem, **{role: laid_out(given[role], "cache slice") for role in "kv"})


@pytest.mark.sweep(keep=["m5-max"])
@each_layer
def test_permuted_views(target):
    q, k, v = (normal((84, 3, 3, 64), mx.bfloat16, seed).swapaxes(1, 2) for seed in range(3))
    assert_right(target, PLAIN, q=q, k=k, v=v)


@each_layer
def test_the_stride_of_an_axis_of_one_is_never_used(target):
    problem = sized(WITH_LSE, 1, 1, 1, 1, 1)
    for queries in (1, 65):
        given = arguments(sized(problem, 1, 1, 1, queries, 1))
        k, v = (mx.as_strided(given[role], (1, 1, 1, 64), (7, 2**40, 3, 1)) for role in "kv")
        assert_right(target, sized(problem, 1, 1, 1, queries, 1), k=k, v=v)


@each_layer
@pytest.mark.parametrize("queries", [1, 8, 65])
def test_bfloat16_is_never_narrowed_to_float16(target, queries):
    problem = sized(PLAIN, 1, 2, 2, queries, 70)
    q, k, v = (arguments(problem)[role] for role in "qkv")
    assert_right(target, problem, q=q * 2**20, k=k * 2**-20, v=v * 2**30)


@each_layer
def test_calls_that_differ_only_in_their_settings_share_one_eval(target):
    base = arguments(sized(PLAIN, 1, 2, 1, 65, 70))
    changes = [{}, {"scale": 0.1}, {"mask": "causal"}, {"window_size": 9}, {"window_size": 10}]
    with target.kit() as plans:
        results = [sk.scaled_dot_product_attention(**base | each) for each in changes]
        mx.eval(results)
    assert len({plan.source for plan in plans}) == 1
    for result, each in zip(results, changes, strict=True):
        Reference(**base | each).check(result)


@decoding_layers
def test_a_scale_past_float32_is_infinite_as_in_mlx(target):
    given = arguments(sized(PLAIN, 1, 2, 1, 1, 5)) | {"scale": 1e40}
    assert np.isnan(wide(attend(target, given)[0])).all()


@pytest.mark.sweep(keep=["2-1-70-bool"])
@decoding_layers
@pytest.mark.parametrize("mask", ["bool", "additive"])
@pytest.mark.parametrize(
    ("heads", "queries", "keys"), [(2, 1, 70), (4, 1, 1100), (8, 1, 1100), (8, 7, 150)]
)
def test_nan_in_a_caches_unused_slots_stays_there(target, mask, heads, queries, keys):
    given = arguments(sized(PLAIN, 2, heads, 1, queries, keys))
    slots = mx.arange(keys)
    used = mx.stack([slots < 11, slots % 7 != 3])[:, None, None, :]
    given["mask"] = used if mask == "bool" else mx.where(used, 0, -mx.inf).astype(mx.bfloat16)
    spoiled = "kv" if mask == "bool" else "v"  # NaN plus an additive mask is NaN
    nans = {role: mx.where(used.swapaxes(2, 3), given[role], mx.nan) for role in spoiled}
    Reference(**given).check(attend(target, given | nans)[0])
