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
    report, fused = PatchReport(), set()
    for place in places:
        is_inside = any(id(each) in fused for each in place.ancestors)
        try:
            change, reason = _change(place.module)
            text = change.text if change else ""
            if change and change.is_fused:
                fused.add(id(place.module))
            elif survey.is_bypassed(place) and not is_inside:
                raise Unfamiliar("its parent reads its weight, and never calls it")
            elif text in ("", "attention masks") and (
                why_not := reason or survey.left_out(place.module)
            ):
                raise Unfamiliar(why_not)
            if text and not survey.is_only_looked_up(place):
                report.patched[place.path] = text
        except Unfamiliar as why:
            if not is_inside:
                report.skipped[place.path] = str(why)
        except Exception as error:  # a module's own hooks may raise anything
            report.skipped[place.path] = f"looking at it raised {error!r}"
    return report


def _change(module: "nn.Module") -> tuple[classes.Change | None, str]:
    """Gives the module its new class. Says what that changes, and why it is no more."""
    from mlx_steelkit.integrations import attention, blocks, layers
    from mlx_steelkit.integrations.guards import Unfamiliar

    change, reason = None, ""
    try:
        change = layers.change_for(module) or attention.change_for(module)
    except Unfamiliar as why:
        reason = str(why)
    change, unfused = blocks.change_for(module, change)
    if change:
        cls = classes.patched_class(classes.original_class(module), change)
        object.__setattr__(module, "__class__", cls)
    return change, reason or unfused * (unfused != blocks.NOTHING)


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
