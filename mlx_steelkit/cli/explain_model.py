"""`steelkit explain --model`: what a language model would run on a chip."""

import argparse
from pathlib import Path

from mlx_steelkit.cli import problems
from mlx_steelkit.cli.terminal import Report, Terminal
from mlx_steelkit.integrations import models
from mlx_steelkit.integrations.forecast import Forecast, Step, estimate, forecast, kind_of_path
from mlx_steelkit.integrations.generation import CHUNK
from mlx_steelkit.runtime.context import current_route

_CONTEXT = 512
_STEPS = 3  # of decoding, that a forecast builds after the prompt


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a whole model")
    group.add_argument("--model", help="a hub name or a folder, in place of an op and a shape")
    group.add_argument(
        "--context",
        type=problems.count,
        metavar="TOKENS",
        help=f"the prompt's length (default: {_CONTEXT})",
    )
    group.add_argument(
        "--profile",
        action="store_true",
        help="also estimate each token's time on an Apple chip, which needs the simulator",
    )


def run(arguments: argparse.Namespace, terminal: Terminal) -> Report:
    if extra := [*filter(None, [arguments.op]), *problems.problem_flags(arguments)]:
        raise ValueError(f"{extra[0]} describes one problem, so it does not go with --model")
    chip, policy = problems.named_chip(arguments), current_route().policy
    if arguments.profile and chip.is_hopper:
        raise ValueError(f"--profile needs an Apple chip, such as m3-max, not the {chip.name}")
    format = problems.named_format(arguments)
    folder = models.locate(arguments.model, config_only=True)
    config = models.config_in(folder)
    context = _context(arguments.context, models.context_limit(config))
    # The hub's cache may hold only some of the weights.
    is_local = Path(arguments.model).expanduser().exists()
    has_weights = is_local and any(folder.glob("model*.safetensors"))
    model = models.load_weights(folder) if has_weights else models.from_config(config, format)
    problems.convert(model, arguments)
    models.blank_weights(model)
    try:
        found = forecast(model, chip, context)
    except models.CONFIG_ERRORS as error:
        raise ValueError(f"{arguments.model} cannot be called on tokens: {error!r}") from error

    report = {
        "model": arguments.model,
        "model_type": config["model_type"],
        "weights": models.describe_weights(model),
        "weight_bytes": models.weight_bytes(model),
        "chip": chip.name,
        "policy": policy,
        "context": context,
        "prefill": _uses(found.prefill),
        "decoding": _uses(found.decoding),
        "launches_per_token": {
            "before": found.unpatched.launches,
            "after": found.decoding.launches,
            "kit": found.decoding.kit_launches,
            "stock": dict(found.decoding.stock_launches.most_common()),
        },
        "chain_per_token": {"before": found.unpatched.chain, "after": found.decoding.chain},
        "seconds_per_token": estimate(found.decoding, chip)._asdict()
        if arguments.profile
        else None,
        "on_stock": _on_stock(found),
        "assumptions": _assumptions(policy, has_weights),
    }
    _show(report, terminal)
    return report


def _context(wanted: int | None, limit: int | None) -> int:
    context = wanted or min(_CONTEXT, (limit or 2 * _CONTEXT) // 2)
    if limit and not 0 < context <= limit - _STEPS:
        raise ValueError(
            f"the model takes {limit} tokens in all, so --context can be at most {limit - _STEPS}"
        )
    return context


def _uses(step: Step) -> list[Report]:
    return [
        {"module": module, "calls": calls, "launches": len(plan.kernels) if plan.schedule else None}
        | problems.plan_report(plan)
        | {"choice": plan.choice}
        for (module, plan), calls in step.uses.items()
    ]


def _on_stock(found: Forecast) -> list[Report]:
    """Modules that `patch` leaves alone, and calls that no kit kernel takes."""
    left = [(kind_of_path(path), why) for path, why in found.report.skipped.items()]
    for step in (found.prefill, found.decoding):
        left += [(use.module, use.plan.reason) for use in step.uses if not use.plan.schedule]
    return [{"module": module, "reason": why} for module, why in dict.fromkeys(left)]


def _assumptions(policy: str, has_weights: bool) -> list[str]:
    found = []
    if policy == "auto":
        found.append(
            'Under "auto", first use may still choose stock for any of these, and a layer outside '
            "a fused module may keep its own code in decoding. The figures assume that the kit "
            "wins unless a stored timing says otherwise."
        )
    found.append(
        "Launches are read from the graph of one token, without sampling. Each of MLX's primitives "
        "counts as one, though MLX may split some and join others, and a view counts as none. "
        "Where mlx-lm has a Metal kernel of its own, as for a recurrence, only a Mac counts it as "
        "one."
    )
    if not has_weights:
        found.append("The dtype and the format come from the config and the flags alone.")
    return [*found, "Fewer launches need not be faster. `steelkit bench --model` measures that."]


def _show(report: Report, terminal: Terminal) -> None:
    terminal.say("{model}: {model_type}, {weights}, on {chip}".format(**report))
    context = report["context"]
    chunk = f"the last {CHUNK} of " * (context > CHUNK)
    for phase, title in (
        ("prefill", f"Prefill of {chunk}{context} tokens"),
        ("decoding", f"Decoding, for each token after those {context}"),
    ):
        terminal.say(f"\n{title}")
        terminal.table(
            ("module", "calls", "problem", "kernel", "plan"),
            (
                [use[key] for key in ("module", "calls", "problem", "kernel", "choice")]
                for use in report[phase]
            ),
        )

    launches = report["launches_per_token"]
    terminal.say(
        "\nLaunches for each token: {before} before and {after} after, of which {kit} are the "
        "kit's.".format(**launches)
    )
    terminal.say(
        "The longest chain of dependent launches: {before} before and {after} after.".format(
            **report["chain_per_token"]
        )
    )
    if seconds := report["seconds_per_token"]:
        before, after = (f"{1e3 * seconds[side]:.2f} ms" for side in ("before", "after"))
        only = ", ".join(seconds["without_rival"])
        terminal.say(
            f"The profiler's estimate for each token: {before} before and {after} after. It is a "
            "model, not a timing. It omits the cost of launching, and MLX's kernels other than "
            "products and attention." + f" So {only} counts only after." * bool(only)
        )
    terminal.say("\nOn stock")
    for why in dict.fromkeys(each["reason"] for each in report["on_stock"]):
        modules = (each["module"] for each in report["on_stock"] if each["reason"] == why)
        terminal.say(f"  {', '.join(modules)}: {why}")
    rest = ", ".join(f"{count} {name}" for name, count in launches["stock"].items())
    terminal.say(
        "  Lookups, cache updates, and the norms and other small ops that no kernel takes in"
    )
    terminal.say(f"  Stock's launches for each token: {rest}")
    terminal.say("\n" + "\n".join(report["assumptions"]))
