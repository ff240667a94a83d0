"""One-line launches for the simulator's tests."""

import mlx.core as mx

from mlx_steelkit import sim


def launch(
    source,
    header="",
    *,
    threads=1,
    group=None,
    size=None,
    dtype=mx.float32,
    run=None,
    init_value=None,
    atomic=False,
    template=None,
    **inputs,
):
    """Runs `source` with inputs named by keyword, one output `out`, and `i` as the thread's id."""
    kernel = sim.metal_kernel(
        "probe",
        list(inputs),
        ["out"],
        f"[[maybe_unused]] const uint i = thread_position_in_grid.x; {source}",
        header,
        ensure_row_contiguous=False,
        atomic_outputs=atomic,
    )
    return kernel.launch(
        run or sim.Run(),
        inputs=list(inputs.values()),
        output_shapes=[(threads if size is None else size,)],
        output_dtypes=[dtype],
        grid=(threads, 1, 1),
        threadgroup=(group or threads, 1, 1),
        init_value=init_value,
        template=template,
    )[0]


def marked_line(text, mark="// here"):
    """The number of the one line that carries `mark`."""
    (number,) = [number for number, line in enumerate(text.split("\n"), 1) if mark in line]
    return number
