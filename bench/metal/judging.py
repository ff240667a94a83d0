"""A row's figures by the instruments that need no GPU."""

import functools
from typing import Any

from bench.metal import export, ptxas, sides
from bench.metal.report import BACKWARD_LIMIT, NORM_LIMIT, PAGING_LIMIT, REDUCTION_LIMIT
from bench.metal.rows import Row
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.runtime.profiling import best_of, profiled

Data = dict[str, Any]

_assembled = functools.cache(ptxas.within_apples_limit)


def slots(row: Row, chip: Chip) -> Data:
    kit, rival = profiled(sides.kit(row, chip), chip), best_of(sides.rivals(row, chip), chip)
    kit = kit._replace(profiles=kit.profiles[row.is_backward :])
    found = {"chip": chip.name, "group": row.group, "name": row.name, "kit": kit.as_dict()}
    # A row that is compared with the kit's own kernel has a limit of its own.
    limit = BACKWARD_LIMIT if row.is_backward else NORM_LIMIT if row.is_normed else None
    limit = REDUCTION_LIMIT if row.group == "loss" else PAGING_LIMIT if row.is_paged else limit
    return found | {"rival": rival and rival.as_dict(), "limit": limit}


def registers(row: Row, chip: Chip) -> Data:
    """Of each of the kit's launches, under Apple's limit."""
    programs: dict[str, str] = {}
    side, launches = export.side(sides.kit(row, chip), chip, programs), []
    for launch in side["launches"]:
        _, count, stack_bytes = _assembled(programs[launch["program"]], launch["threads"])[0]
        launches.append(
            {"kernel": launch["kernel"], "registers": count, "stack_bytes": stack_bytes}
        )
    return {"group": row.group, "name": row.name, "plan": side["name"], "launches": launches}
