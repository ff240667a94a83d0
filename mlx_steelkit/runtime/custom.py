"""`sk.kernel`: a user's own Metal kernel, written with the kit's headers."""

import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.codegen.includes import resolve
from mlx_steelkit.sim.kernel import Kernel, define
from mlx_steelkit.sim.places import Places
from mlx_steelkit.sim.run import current
from mlx_steelkit.sim.signature import Definition, TemplateValue


class CustomKernel:
    """What `kernel` returns. Metal and the simulator get the same text."""

    def __init__(
        self,
        definition: Definition,
        ensure_row_contiguous: bool,
        compile_options: Mapping[str, str] | None,
        places: Places,
    ) -> None:
        self._definition = definition
        self._ensure_row_contiguous = ensure_row_contiguous
        self._compile_options = None if compile_options is None else dict(compile_options)
        self._simulated = Kernel(definition, ensure_row_contiguous, places)

    def __call__(
        self,
        *,
        inputs: Sequence[mx.array | bool | int | float | complex],
        output_shapes: Sequence[Sequence[int]],
        output_dtypes: Sequence[mx.Dtype],
        grid: Sequence[int],
        threadgroup: Sequence[int],
        template: Sequence[tuple[str, TemplateValue]] | None = None,
        init_value: float | None = None,
        verbose: bool = False,
        stream: mx.Stream | mx.Device | mx.DeviceType | None = None,
    ) -> list[mx.array]:
        launch = self._on_metal if _runs_on_metal() else self._simulated
        return launch(
            inputs=inputs,
            output_shapes=output_shapes,
            output_dtypes=output_dtypes,
            grid=grid,
            threadgroup=threadgroup,
            template=template,
            init_value=init_value,
            verbose=verbose,
            stream=stream,
        )

    @functools.cached_property
    def _on_metal(self) -> Any:
        return mx.fast.metal_kernel(
            **dataclasses.asdict(self._definition),
            ensure_row_contiguous=self._ensure_row_contiguous,
            compile_options=self._compile_options,
        )


def kernel(
    name: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    source: str,
    header: str = "",
    ensure_row_contiguous: bool = True,
    atomic_outputs: bool = False,
    compile_options: Mapping[str, str] | None = None,
) -> CustomKernel:
    """`mx.fast.metal_kernel`, where `header` and `source` may `#include <steelkit/...>`.

    Each call runs on Metal, or in the simulator inside `simulate` and on a machine with no Metal.
    Raises ValueError for an include that names none of the kit's headers.
    """
    written = define(
        name, input_names, output_names, source, header, atomic_outputs, compile_options
    )
    header, source = resolve(header, source)
    caller = sys._getframe(1)
    return CustomKernel(
        dataclasses.replace(written, header=header, source=source),
        bool(ensure_row_contiguous),
        compile_options,
        Places(written, caller.f_code.co_filename, caller.f_lineno),
    )


def _runs_on_metal() -> bool:
    installed = mx.fast.metal_kernel is sim.metal_kernel
    return current() is None and not installed and mx.metal.is_available()
