"""Prints the tables, and judges them."""

import argparse
import math
from collections.abc import Sequence

from bench.counts import attention, dense, quantized, targets, wirings
from bench.counts.measure import LIMIT, Row, count, count_all, ratios, within_limit

FAMILIES = {
    "Dense": dense.ROWS,
    "Quantized": quantized.ROWS,
    "Wirings": wirings.ROWS,
    "Attention": attention.ROWS,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.counts", description="Count the kit's kernels beside MLX's own."
    )
    parser.add_argument("--only", default="", help="the rows whose name or table holds this text")
    only = parser.parse_args(arguments).only.lower()
    families = {
        title: [row for row in rows if only in f"{title} {row.name}".lower()]
        for title, rows in FAMILIES.items()
    }
    wanted = [each for each in targets.TARGETS if only in f"targets {each.name}".lower()]
    if not wanted and not any(families.values()):
        parser.error(f"no row's name holds {only!r}")

    print("Each count is kit / MLX (their ratio).")
    missed = [name for title, rows in families.items() if rows for name in _compare(title, rows)]
    failures = [f"Over {LIMIT} times MLX's device bytes or MMA work: {name}" for name in missed]
    failures += [f"Target missed: {name}" for name in (_judge(wanted) if wanted else ())]
    for line in failures:
        print(line)
    return 1 if failures else 0


def _compare(title: str, rows: Sequence[Row]) -> list[str]:
    """Returns the names of the rows over the limit."""
    counters = ["Device bytes", "MMA FLOPs", "Threadgroup bytes", "Barriers"]
    _heading(title, ["Problem", "MLX's choice", *counters, "Own plan: bytes, FLOPs"])
    missed = []
    for row in rows:
        stock, kit, planned = map(
            count if row.regular else count_all, (row.stock, row.kit, row.planned)
        )
        cells = [
            f"{_short(ours)} / {_short(theirs)}" + (f" ({ratio:.2f})" if theirs else "")
            for ours, theirs, ratio in zip(kit, stock, ratios(kit, stock), strict=True)
        ]
        own = ("-" if math.isinf(ratio) else f"{ratio:.2f}" for ratio in ratios(planned, stock)[:2])
        _line([row.name, row.choice, *cells, ", ".join(own)])
        missed += [] if within_limit(kit, stock) else [row.name]
    return missed


def _judge(wanted: Sequence[targets.Target]) -> list[str]:
    """Returns the names of those missed."""
    _heading("Targets", ["Case", "Target", "Counted"])
    missed = []
    for target in wanted:
        counted, met = target.measure()
        _line([target.name, target.goal, counted])
        missed += [] if met else [target.name]
    return missed


def _heading(title: str, columns: Sequence[str]) -> None:
    print(f"\n## {title}\n")
    _line(columns)
    print("|---" * len(columns) + "|")


def _line(cells: Sequence[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def _short(value: float) -> str:
    power = min(int(math.log10(value)) // 3, 4) if value else 0
    return f"{value / 1000**power:.3g}{('', 'k', 'M', 'G', 'T')[power]}"
