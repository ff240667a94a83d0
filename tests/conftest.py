import os

import pytest
from hypothesis import HealthCheck, settings

from mlx_steelkit.dispatch import tuning
from mlx_steelkit.ops.product import forget_plans
from mlx_steelkit.runtime import routing, verdicts

# Seeded and quick by default. HYPOTHESIS_PROFILE=long explores.
_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=12, derandomize=True, **_common)
settings.register_profile("long", max_examples=300, **_common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def nothing_stored(tmp_path, monkeypatch):
    """The developer's own tuning results and verdicts must not steer the tests."""
    monkeypatch.setattr(tuning, "folder", lambda: tmp_path / "tuning")
    monkeypatch.setattr(verdicts, "folder", lambda: tmp_path / "verdicts")
    monkeypatch.setattr(routing, "_warned", set())
    verdicts.forget_all()
    forget_plans()
