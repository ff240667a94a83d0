import mlx.core as mx
import pytest

from tests.support.arm64 import driver, on_arm64  # noqa: F401


@pytest.fixture(autouse=True)
def seeded():
    mx.random.seed(0)
