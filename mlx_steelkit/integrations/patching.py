"""Moves a model onto the kit in place, and back.

Only each module's class changes, so parameters, their names and other models are untouched.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import mlx.nn as nn


@dataclass
class PatchReport:
    """Modules by their path in the model: what now runs on the kit, and why the rest does not."""

    patched: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        modules = "module" if len(self.patched) == 1 else "modules"
        lines = [f"{len(self.patched)} {modules} on the kit, {len(self.skipped)} left alone"]
        return "\n".join(lines + [f"  {path}: {why}" for path, why in self.skipped.items()])


def patch(model: "nn.Module") -> PatchReport:
    """Sends every linear layer and tied embedding head, dense or quantized, through `sk.linear`."""
    import mlx.nn as nn

    from mlx_steelkit.integrations.layers import REPLACEMENTS, Patched, patched_class

    report = PatchReport()
    for path, module in _modules(model, "patch"):
        if isinstance(module, nn.QQLinear):
            report.skipped[path] = "the kit has no kernel for quantized activations"
        for stock, method, replacement in REPLACEMENTS:
            if not isinstance(module, stock):
                continue
            original = type(module)
            if not isinstance(module, Patched):
                if getattr(original, method) is not getattr(stock, method):
                    report.skipped[path] = f"{original.__name__} has its own {method}"
                    continue
                module.__class__ = patched_class(original, replacement, method)
            report.patched[path] = f"{stock.__name__}.{method}"
    return report


def unpatch(model: "nn.Module") -> None:
    """Gives every module that `patch` changed its own class back."""
    from mlx_steelkit.integrations.layers import Patched

    for _, module in _modules(model, "unpatch"):
        if isinstance(module, Patched):
            module.__class__ = type(module).__bases__[-1]


def _modules(model: "nn.Module", op: str) -> list[tuple[str, "nn.Module"]]:
    import mlx.nn as nn

    if not isinstance(model, nn.Module):
        raise TypeError(f"[{op}] model must be an mlx.nn.Module, not {type(model).__name__}")
    return sorted(model.named_modules(), key=lambda named: named[0])
