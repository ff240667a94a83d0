"""When a patched module of a few rows calls the kit, under `auto`."""

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_steelkit as sk
from mlx_steelkit.integrations import cost_rule
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.warm import forget_plans
from tests.support.machines import a_mac


@pytest.fixture
def launches(monkeypatch):
    """Of one call of a patched layer, on a Mac where the kit takes these times."""
    layer, times = nn.Linear(32, 24), {}
    sk.patch(layer)
    monkeypatch.setattr(routing, "_race", lambda *_: times)
    monkeypatch.setattr(routing, "check", lambda *_: None)

    def count(rows, kit_us=10, stock_us=1000, host_us=2):
        monkeypatch.setattr(cost_rule, "host_us", lambda: host_us)
        times.update(kit_us=kit_us, stock_us=stock_us)
        run.launches.clear()
        layer(mx.ones((rows, 32)))
        return len(run.launches)

    with a_mac(checked=False) as run, sk.policy("auto"):
        yield count


@pytest.mark.parametrize(
    ("kit_us", "stock_us", "host_us", "pays"),
    [
        *((10, 105, 2, False), (10, 115, 2, True), (120, 129, 2, False), (120, 131, 2, True)),
        *((10, 65, 1, True), (120, 126, 1, True), (120, 200, 4, False)),
    ],
)
def test_one_row_takes_the_kit_only_if_that_pays_for_this_hosts_python(
    launches, kit_us, stock_us, host_us, pays
):
    launches(1, kit_us, stock_us, host_us)
    assert launches(1) == pays
    assert launches(40) == 1


def test_a_few_rows_wait_for_first_use_until_they_recur(launches, monkeypatch):
    monkeypatch.setattr(cost_rule, "_RECURRING_CALLS", 3)
    assert [launches(2) > 0 for _ in range(4)] == [False, False, True, True]
    forget_plans()  # as in a later process, which has the verdicts
    assert launches(2) > 0


def test_first_use_can_be_asked_for_at_once(launches):
    assert launches(2) == launches(3) == launches(4) == 0
    with cost_rule.eagerly():
        assert launches(3) > 0 and launches(4) > 0
    assert (launches(2), launches(3), launches(4)) == (0, 1, 1)


def test_the_hosts_speed_is_measured():
    assert 0.05 < cost_rule.host_us() < 1000
