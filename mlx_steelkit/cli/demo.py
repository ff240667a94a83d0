"""Answer a prompt with a real language model, its layers on kit kernels.

They run on this machine's GPU, or in the simulator if it has none. With no network, a small
built-in model stands in. --bits, --group-size or --mode quantizes the model first.
"""

import argparse
import collections
import contextlib
import time
from collections.abc import Iterator

import mlx.core as mx

from mlx_steelkit.cli import problems
from mlx_steelkit.cli.demo_models import ChatModel, DemoModel, Reciter
from mlx_steelkit.cli.logits import MAX_LOGIT_ERROR, logit_error
from mlx_steelkit.cli.terminal import Report, Terminal
from mlx_steelkit.core.chips import local_chip
from mlx_steelkit.integrations import models
from mlx_steelkit.integrations.patching import patch, unpatch
from mlx_steelkit.runtime.context import Route, Session, current_route, routed, simulate
from mlx_steelkit.runtime.plan import Plan


def configure(parser: argparse.ArgumentParser) -> None:
    default = " (default: %(default)s)"
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a hub name or a folder" + default,
    )
    parser.add_argument("--prompt", default="What is the capital of France?", help=default)
    parser.add_argument("--max-tokens", type=problems.count, default=32, help=default)
    parser.add_argument("--chip", help="simulate this chip, even if there is a GPU")
    problems.add_format(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Report:
    if not arguments.prompt.strip():
        raise ValueError("--prompt is empty")
    if arguments.prompt.encode(errors="ignore").decode() != arguments.prompt:
        raise ValueError("--prompt has bytes that are not valid text in this terminal's encoding")
    format = problems.named_format(arguments)
    local = local_chip()
    simulated = arguments.chip or (None if local else "m3-max")
    with _kit_kernels(simulated):
        pass  # A bad chip is refused before the download.

    demo = _demo_model(arguments, terminal)
    if local and local.is_hopper and not simulated:
        models.narrow_float32(demo.model)
    if format:
        terminal.note(f"Quantizing to {format}")
        models.quantize(demo.model, format)
        mx.eval(demo.model.parameters())
    patched = patch(demo.model)
    if not patched.patched:
        raise ValueError(f"nothing in {demo.name} can run on the kit: {patched}")
    if patched.skipped:
        terminal.note(str(patched))

    start = time.perf_counter()
    with _kit_kernels(simulated) as plans:
        tokens, logits = _generate(demo, arguments.max_tokens, terminal)
    seconds = time.perf_counter() - start

    terminal.note("Running the same tokens through stock MLX")
    unpatch(demo.model)
    error = logit_error(logits, demo.replay(tokens))

    where = f"Metal kernels for {simulated}, simulated on the CPU" if simulated else "this GPU"
    answer = demo.decode(tokens)
    name = f"{demo.name} in {format}" if format else demo.name
    terminal.say(f"Model:  {name}, {len(patched.patched)} modules on {where}")
    terminal.say(f"Prompt: {demo.prompt}\nAnswer: {answer}\n")
    terminal.table(("problem", "plan", "calls"), _rows(plans))
    terminal.say(
        "\nLogit error against stock: {relative:.2%} of their norm; at most {largest:.3g}, on "
        "logits up to {scale:.3g}.".format(**error)
    )
    terminal.say(
        f"Stock picks the same token at {error['same_tokens']} of {len(tokens)} steps. "
        f"Generating took {seconds:.1f} s."
    )
    ok = error["relative"] <= MAX_LOGIT_ERROR
    if not ok:
        terminal.note("That error is too large for rounding. `steelkit doctor` checks each kernel.")
    return {
        "ok": ok,
        "model": demo.name,
        "format": str(format) if format else None,
        "simulated": simulated,
        "prompt": demo.prompt,
        "answer": answer,
        "seconds": seconds,
        "logit_error": error,
        "plans": [
            problems.plan_report(plan) | {"calls": calls}
            for plan, calls in collections.Counter(plans).items()
        ],
    }


def _rows(plans: list[Plan]) -> Iterator[tuple[str, str, int]]:
    """Problems of one size class share a row, under the largest of them."""
    groups = collections.defaultdict(list)
    for plan in plans:
        groups[plan.problem.size_class, plan.choice].append(plan.problem)
    for (_, choice), group in groups.items():
        largest = max(group, key=lambda problem: problem.flops)
        yield "up to " * (len(set(map(str, group))) > 1) + str(largest), choice, len(group)


def _demo_model(arguments: argparse.Namespace, terminal: Terminal) -> DemoModel:
    terminal.note(f"Loading {arguments.model}")
    try:
        return ChatModel(arguments.model, arguments.prompt)
    except models.OfflineError as error:
        terminal.note(f"{error}. Running a small built-in model, which recites one sentence.")
        return Reciter()


@contextlib.contextmanager
def _kit_kernels(simulated: str | None) -> Iterator[list[Plan]]:
    """Yields the plans of the calls made inside."""
    with simulate(simulated, checked=False) if simulated else contextlib.nullcontext():
        session = current_route().session or Session()
        session.plans = []
        with routed(Route("kit", session)):
            yield session.plans


def _generate(demo: DemoModel, limit: int, terminal: Terminal) -> tuple[list[int], mx.array]:
    """Greedy decoding: the tokens, and the logits that chose each."""
    tokens: list[int] = []
    logits = []
    with terminal.progress("generating", limit) as step:
        while len(tokens) < limit and not (tokens and demo.is_last(tokens[-1])):
            step(repr(demo.decode(tokens)[-40:]) if tokens else "reading the prompt")
            logits.append(demo.next_logits(tokens))
            tokens.append(int(logits[-1].argmax()))
    return tokens, mx.stack(logits)
