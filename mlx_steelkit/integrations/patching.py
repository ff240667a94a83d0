"""Moves a model onto the kit in place, and back.

Only each module's class changes, so parameters, their names and other models are untouched.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mlx_steelkit.integrations import classes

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
        lines += [f"  {count} x {text}" for text, count in Counter(self.patched.values()).items()]
        paths: dict[str, list[str]] = {}
        for path, why in self.skipped.items():
            paths.setdefault(why, []).append(path or "the model")
        for why, (first, *others) in paths.items():
            lines.append(f"  left {first}{f' and {len(others)} more' * bool(others)}: {why}")
        return "\n".join(lines)


def patch(model: "nn.Module") -> PatchReport:
    """Sends linear layers, MLPs, experts, adapters and attention through the kit's ops."""
    from mlx_steelkit.integrations import attention, layers, mlps

    report = PatchReport()
    for path, module in _modules(model, "patch"):
        _restore(module)
        try:
            changes = (rules.change_for(module) for rules in (layers, attention, mlps))
            change = next(filter(None, changes), None)
        except classes.Unfamiliar as why:
            report.skipped[path] = str(why)
            continue
        if change:
            module.__class__ = classes.patched_class(type(module), change)
            report.patched[path] = change.text
        elif why_not := _left_out(module):
            report.skipped[path] = why_not
    return report


def _left_out(module: "nn.Module") -> str | None:
    """For a module that no rule takes, if its name says that a user would look for it."""
    name = type(module).__name__
    for ending, why in (
        (("Linear",), "is no linear layer that the kit knows"),
        (("MLP", "FeedForward"), "is no MLP that the kit can fuse"),
        (("Attention", "AttentionBlock"), "calls no attention function that the kit knows"),
    ):
        if name.endswith(ending):
            return f"{name} {why}"
    return None


def unpatch(model: "nn.Module") -> None:
    """Gives every module that `patch` changed its own class back."""
    for _, module in _modules(model, "unpatch"):
        _restore(module)


def _restore(module: "nn.Module") -> None:
    if isinstance(module, classes.Patched):
        module.__class__ = classes.original_class(module)
    for name in classes.GAINED:
        vars(module).pop(name, None)


def _modules(model: "nn.Module", op: str) -> list[tuple[str, "nn.Module"]]:
    import mlx.nn as nn

    if not isinstance(model, nn.Module):
        raise TypeError(f"[{op}] model must be an mlx.nn.Module, not {type(model).__name__}")
    return sorted(model.named_modules(), key=lambda named: named[0])
