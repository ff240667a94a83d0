"""The pytest plugin: `--simulate-metal` runs a suite's Metal kernels in the simulator.

Every pytest run loads this module, so it lies outside the package and imports MLX only if asked.
"""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("steelkit").addoption(
        "--simulate-metal",
        action="store_true",
        help="run mx.fast.metal_kernel in mlx_steelkit's checking simulator, report Metal as "
        "available, and disable mx.compile",
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """The earliest hook: a conftest may import modules that build their kernels at once."""
    if not early_config.known_args_namespace.simulate_metal:
        return
    try:
        from mlx_steelkit import sim
    except ImportError as error:
        raise pytest.UsageError(f"--simulate-metal: {error}") from None
    import mlx.core as mx

    sim.install(metal_available=True)
    early_config.add_cleanup(sim.uninstall)
    # The simulator evaluates a kernel's inputs, which a compiled function's do not allow.
    mx.disable_compile()
