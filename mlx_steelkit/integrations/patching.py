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
    from mlx_steelkit.integrations.guards import Unfamiliar

    places = _places(model, "patch")
    for place in places:
        _restore(place.module)
    report, fused = PatchReport(), set[int]()
    # Traces are shared by class, so every module has its new one before any is tried.
    for place, (text, obstacle) in [(place, _change(place.module)) for place in places]:
        try:
            if text := _verdict(place, text, obstacle, fused):
                report.patched[place.path] = text
        except Unfamiliar as why:
            if fused.isdisjoint(map(id, place.ancestors)):  # else a graph has taken it in
                report.skipped[place.path] = str(why)
        except Exception as error:
            report.skipped[place.path] = f"looking at it raised {error!r}"
    return report


def _change(module: "nn.Module") -> tuple[str, str]:
    """Gives the module its new class. Says what its own code would then run as, or why not."""
    from mlx_steelkit.integrations import attention, blocks, layers, survey
    from mlx_steelkit.integrations.guards import Unfamiliar

    own, obstacle = None, ""
    try:
        try:
            own = layers.change_for(module) or attention.change_for(module)
        except Unfamiliar as why:
            obstacle = str(why)
        if change := blocks.change_for(module, own) if survey.may_fuse(module) else own:
            cls = classes.patched_class(classes.original_class(module), change)
            object.__setattr__(module, "__class__", cls)
    except Exception as error:  # a module's own hooks may raise anything
        return "", f"looking at it raised {error!r}"
    return own.text if own else "", obstacle


def _verdict(place: "Place", text: str, obstacle: str, fused: set[int]) -> str:
    """For the report, which omits a module if this is empty. Adds to the `fused` modules."""
    from mlx_steelkit.integrations import blocks, survey, trial
    from mlx_steelkit.integrations.guards import Unfamiliar

    module, unfused = place.module, ""
    if isinstance(module, classes.Patched) and survey.may_fuse(module):
        found, unfused, is_always = trial.trial(module)
        if found and is_always:
            fused.add(id(module))
        if found and (is_always or not survey.recurs(module)):
            return found
        if not (found or unfused or obstacle or text):
            return trial.UNTRIED
    if survey.is_bypassed(place):
        raise Unfamiliar("its parent reads its weight, and never calls it")
    if text in ("", "attention masks"):
        unfused = "" if unfused == blocks.NOTHING else unfused
        if why := obstacle or survey.left_out(module, unfused):
            raise Unfamiliar(why)
    return "" if survey.is_only_looked_up(place) else text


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
