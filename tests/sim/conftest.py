from tests.support.arm64 import driver, on_arm64  # noqa: F401
