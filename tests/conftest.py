import os

import pytest
from hypothesis import HealthCheck, settings

from mlx_steelkit.dispatch import tuning
from mlx_steelkit.ops.product import forget_plans

# Seeded and quick by default. HYPOTHESIS_PROFILE=long explores.
_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=12, derandomize=True, **_common)
settings.register_profile("long", max_examples=300, **_common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def no_stored_tuning(tmp_path, monkeypatch):
    """The developer's own tuning results must not steer the tests."""
    monkeypatch.setattr(tuning, "folder", lambda: tmp_path / "tuning")
    forget_plans()
