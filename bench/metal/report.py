"""Each instrument's figures as a table, with the targets that they miss."""

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

Data = dict[str, Any]

# The most that the kit may have of MLX's slots, MMA work, and bytes of weights or cache.
LIMIT = 1.05
MEAN_LIMIT = 0.9  # of the slots' geometric mean
BACKWARD_LIMIT = 3.5  # attention's backward pass, over the kit's own forward pass
REDUCTION_LIMIT = 1.1  # the loss's product, over the kit's own product that stores its logits
NORM_LIMIT = 1.1  # a one-row product after a norm, over the kit's own without one
PAGING_LIMIT = 1.1  # attention over pages, over the kit's own on the same keys in one array


class Table(NamedTuple):
    method: str
    rows: list[Data]
    lines: list[list[str]]  # the heading first
    misses: list[str]

    def __str__(self) -> str:
        heading, *body = (f"| {' | '.join(cells)} |" for cells in self.lines)
        misses = (f"MISS: {miss}" for miss in self.misses)
        rule = "|---" * len(self.lines[0]) + "|"
        return "\n".join([self.method, "", heading, rule, *body, "", *misses])


def of_times(rows: list[Data], hardware: str) -> Table:
    lines = [["Group", "Problem", "Kit, us", "MLX, us", "Speed-up", "Target", "MLX's best kernel"]]
    misses = []
    for row in rows:
        kit, *rivals = row["sides"]
        wrong = (side for side in row["sides"] if not side["right"])
        misses += [f"{row['name']}: {x['name']} is wrong, by {x['error']:.2g}" for x in wrong]
        cells = ["-"] * 4
        if rivals := [side for side in rivals if side["right"]]:
            best, target = min(rivals, key=lambda side: side["microseconds"]), row["target"]
            row["speed_up"] = ratio = best["microseconds"] / kit["microseconds"]
            cells = [
                f"{best['microseconds']:.1f}",
                f"{ratio:.2f}",
                f"{target or 0:.2f}",
                best["name"],
            ]
            if target and round(ratio, 2) < round(target, 2):
                misses.append(f"{row['name']}: {ratio:.2f} is under {target:.2f}")
        lines.append([row["group"], row["name"], f"{kit['microseconds']:.1f}", *cells])
    method = f"Both Metal texts, compiled to PTX and timed on an {hardware}. These are not a Mac's."
    return Table(method, rows, lines, misses)


def of_slots(rows: list[Data]) -> Table:
    lines = [
        ["Chip", "Problem", "Slots", "MMA work", "Bytes", "Kit, us", "MLX, us", "MLX's kernel"]
    ]
    misses, by_chip = [], dict[str, list[float]]()
    for row in rows:
        kit, rival, name = row["kit"], row["rival"], f"{row['name']} on {row['chip']}"
        cells = ["-"] * 3 + [f"{1e6 * kit['seconds']:.1f}", "-", "-"]
        if rival:
            ratios = dict(_ratios(kit, rival))
            limits = {"slots": row["limit"]} if row["limit"] else dict.fromkeys(ratios, LIMIT)
            over = (key for key, limit in limits.items() if round(ratios[key], 2) > limit)
            misses += [f"{name}: {ratios[key]:.2f} times the {key}" for key in over]
            by_chip.setdefault(row["chip"], []).extend([ratios["slots"]] * (not row["limit"]))
            keys = ("slots", "mma_flops", "streamed_bytes")
            cells[:3] = [f"{ratios[key]:.2f}" if key in ratios else "-" for key in keys]
            cells[4:] = f"{1e6 * rival['seconds']:.1f}", rival["name"]
        lines.append([row["chip"], row["name"], *cells])
    for chip, found in by_chip.items():
        if len(found) > 1:
            mean = statistics.geometric_mean(found)
            lines.append([chip, "geometric mean", f"{mean:.2f}", *[""] * 5])
            misses += [f"the geometric mean on {chip} is {mean:.2f}"] * (mean > MEAN_LIMIT)
    method = (
        "The profiler's model, not timings. Slots, MMA work and bytes are the kit's over MLX's."
    )
    return Table(method, rows, lines, misses)


def _ratios(kit: Data, rival: Data) -> Iterator[tuple[str, float]]:
    """MMA work is left out where MLX multiplies without matrices."""
    for key in ("slots", "mma_flops", "streamed_bytes"):
        if rival[key]:
            yield key, kit[key] / rival[key]


def of_registers(rows: list[Data]) -> Table:
    lines, misses = [["Problem", "Kernel", "Registers", "Bytes spilled"]], []
    for row in rows:
        for launch in row["launches"]:
            kernel, count, spilled = launch.values()
            lines.append([row["name"], kernel, str(count), str(spilled)])
            misses += [f"{row['name']}: {kernel} spills {spilled} bytes"] * bool(spilled)
    return Table("By NVIDIA's assembler, at Apple's limit of 128.", rows, lines, misses)
