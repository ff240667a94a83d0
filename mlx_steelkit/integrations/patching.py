"""Moves a model onto the kit in place, and back.

Only each module's class changes, so parameters, their names and other models are untouched.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mlx_steelkit.integrations import classes

if TYPE_CHECKING:
    import mlx.nn as nn

    from mlx_steelkit.integrations.survey import Place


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
    from mlx_steelkit.integrations import survey
    from mlx_steelkit.integrations.guards import Unfamiliar

    places = _places(model, "patch")
    for place in places:
        _restore(place.module)
    report = PatchReport()
    for place in places:
        try:
            if survey.is_bypassed(place):
                raise Unfamiliar("its parent reads its weight, and never calls it")
            text = _change(place.module)
            if text in (None, "attention masks") and (why_not := survey.left_out(place.module)):
                raise Unfamiliar(why_not)
            if text and not survey.is_only_looked_up(place):
                report.patched[place.path] = text
        except Unfamiliar as why:
            report.skipped[place.path] = str(why)
        except Exception as error:  # a module's own hooks may raise anything
            report.skipped[place.path] = f"looking at it raised {error!r}"
    return report


def _change(module: "nn.Module") -> str | None:
    """Applies the first rule that takes the module, and says what that did."""
    from mlx_steelkit.integrations import attention, experts, layers, mlps, rewritten
    from mlx_steelkit.integrations.guards import Unfamiliar

    reasons = []
    for rules in (layers, rewritten, attention, experts, mlps):
        try:
            change = rules.change_for(module)
        except Unfamiliar as why:
            reasons.append(why)
            continue
        if change:
            cls = classes.patched_class(classes.original_class(module), change)
            object.__setattr__(module, "__class__", cls)
            return change.text
    if reasons:
        raise reasons[0]
    return None


def unpatch(model: "nn.Module") -> None:
    """Gives every module that `patch` changed its own class back."""
    for place in _places(model, "unpatch"):
        _restore(place.module)


def _restore(module: "nn.Module") -> None:
    if isinstance(module, classes.Patched):
        object.__setattr__(module, "__class__", classes.original_class(module))
    for name in classes.GAINED:
        vars(module).pop(name, None)


def _places(model: "nn.Module", op: str) -> list["Place"]:
    import mlx.nn as nn

    from mlx_steelkit.integrations import survey

    if not isinstance(model, nn.Module):
        raise TypeError(f"[{op}] model must be an mlx.nn.Module, not {type(model).__name__}")
    return survey.places(model)
