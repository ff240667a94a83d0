"""`mx.fast.metal_kernel`, simulated: its arguments, and the variants that they select."""

import math
import operator
import sys
from collections.abc import Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx

from .abi import MAX_BUFFERS, MAX_THREADS
from .errors import CompileError, Triple
from .places import Places
from .run import Diverted, Launch, MacOS, Run, current
from .signature import Definition, Operand, Signature, TemplateValue, is_identifier

if TYPE_CHECKING:
    from .launcher import Variant

_MATH_MODES = ("safe", "relaxed", "fast")
_INT32 = range(-(2**31), 2**31)


class Bytes(NamedTuple):
    """An input bound in constant memory whatever its size, as MLX's own host code can."""

    array: mx.array


class Kernel:
    """What `metal_kernel` returns."""

    def __init__(self, definition: Definition, ensure_row_contiguous: bool, places: Places) -> None:
        self._definition = definition
        self._ensure_row_contiguous = ensure_row_contiguous
        self._places = places
        self._signatures: dict[object, Signature] = {}
        self._variants: dict[object, Variant] = {}

    def __call__(self, **arguments: Any) -> list[mx.array]:
        """Launches under the current Run, or a default one. The keywords are `launch`'s."""
        outputs = self.launch(current() or Run(), None, **arguments)
        return _without_derivatives(self._definition.name, arguments["inputs"], outputs)

    def launch(
        self,
        run: Run,
        plan: object = None,
        *,
        inputs: Sequence[mx.array | Bytes | bool | int | float | complex],
        output_shapes: Sequence[Sequence[int]],
        output_dtypes: Sequence[mx.Dtype],
        grid: Sequence[int],
        threadgroup: Sequence[int],
        template: Sequence[tuple[str, TemplateValue]] | None = None,
        init_value: float | None = None,
        verbose: bool = False,
        stream: object = None,
    ) -> list[mx.array]:
        """Launches under `run`, entered or not, and records `plan` in `run.launches`."""
        from . import buffers, launcher

        definition = self._definition
        _require_length("inputs", inputs, len(definition.input_names))
        _require_length("output_shapes", output_shapes, len(definition.output_names))
        _require_length("output_dtypes", output_dtypes, len(definition.output_names))
        arrays = [_as_array(*named) for named in zip(definition.input_names, inputs, strict=True)]
        shapes = list(map(_shape, output_shapes))
        grid, threadgroup = _triple("grid", grid, 0), _triple("threadgroup", threadgroup, 1)
        if not all(isinstance(dtype, mx.Dtype) for dtype in output_dtypes):
            raise TypeError(f"output_dtypes must hold MLX dtypes, not {output_dtypes!r}")
        if math.prod(threadgroup) > MAX_THREADS:
            raise CompileError(
                f"kernel '{definition.name}': threadgroup {threadgroup} has "
                f"{math.prod(threadgroup)} threads, and Metal allows {MAX_THREADS}"
            )

        operands = tuple(
            Operand.of(array, isinstance(given, Bytes))
            for array, given in zip(arrays, inputs, strict=True)
        )
        values = _template(template)
        if verbose:
            text = Signature(definition, operands, output_dtypes, values).text
            print(f"Generated source code for `{definition.name}`:\n```\n{text}\n```")

        # By repr, because True equals 1 and a Dtype cannot be compared with an int.
        key = (operands, tuple(output_dtypes), repr(values))
        if key not in self._signatures:
            signature = Signature(definition, operands, output_dtypes, values)
            if len(signature.parameters) > MAX_BUFFERS:
                raise CompileError(
                    f"kernel '{definition.name}' binds {len(signature.parameters)} buffers, "
                    f"shapes and strides included, and Metal allows {MAX_BUFFERS}"
                )
            self._signatures[key] = signature
        signature, macos = self._signatures[key], MacOS.parse(run.macos)

        settings = (key, macos, run.checked)
        if not isinstance(run, Diverted) and settings not in self._variants:
            self._variants[settings] = launcher.Variant(signature, macos, run.checked, self._places)
        x, y, z = (max(1, min(sizes)) for sizes in zip(threadgroup, grid, strict=True))
        dispatch = launcher.Dispatch(
            signature,
            self._places,
            plan,
            buffers.bind_inputs(definition.name, arrays, self._ensure_row_contiguous),
            buffers.allocate_outputs(shapes, output_dtypes, init_value, run),
            grid,
            (x, y, z),
        )
        if isinstance(run, Diverted):
            run.instrument(dispatch)
        else:
            counters, unwritten = self._variants[settings].launch(run, dispatch)
            run.launches.append(
                Launch(definition.name, plan, grid, threadgroup, counters, unwritten)
            )
        return [view.array for view in dispatch.outputs]


def metal_kernel(
    name: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    source: str,
    header: str = "",
    ensure_row_contiguous: bool = True,
    atomic_outputs: bool = False,
    compile_options: Mapping[str, str] | None = None,
) -> Kernel:
    """`mx.fast.metal_kernel` on a CPU. A call evaluates its inputs and runs at once.

    Raises CompileError for what Metal would refuse, and KernelFault for undefined behaviour.
    Every math mode computes as "safe" does.
    """
    definition = define(
        name, input_names, output_names, source, header, atomic_outputs, compile_options
    )
    caller = sys._getframe(1)
    places = Places(definition, caller.f_code.co_filename, caller.f_lineno)
    return Kernel(definition, bool(ensure_row_contiguous), places)


def define(
    name: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    source: str,
    header: str,
    atomic_outputs: bool,
    compile_options: Mapping[str, str] | None,
) -> Definition:
    """Checks the arguments of `metal_kernel`."""
    for argument, text in (("name", name), ("source", source), ("header", header)):
        if not isinstance(text, str):
            raise TypeError(f"{argument} must be a string, not {type(text).__name__}")
    if isinstance(input_names, str) or isinstance(output_names, str):
        raise TypeError("input_names and output_names must be lists of strings")
    if not output_names:
        raise ValueError(f"kernel '{name}' needs at least one output")
    if not isinstance(compile_options, Mapping | None):
        raise ValueError(f"compile_options must be a dict, not {compile_options!r}")
    for option, value in (compile_options or {}).items():
        if option != "math_mode" or value not in _MATH_MODES:
            raise ValueError(
                f"compile_options takes only math_mode, one of {_MATH_MODES}, "
                f"not {option}={value!r}"
            )
    for word in (f"custom_kernel_{name}", *input_names, *output_names):
        if not is_identifier(word):
            raise CompileError(f"kernel {name!r}: {word!r} is not a Metal identifier")

    return Definition(
        name, tuple(input_names), tuple(output_names), source, header, bool(atomic_outputs)
    )


def _without_derivatives(
    name: str, inputs: Sequence[object], outputs: list[mx.array]
) -> list[mx.array]:
    """Ties outputs to inputs. As constants they would have a gradient of zero, not an error."""

    def refuse(*_: object) -> None:
        raise ValueError(
            f"kernel '{name}' has no derivative, as on a Mac. Give it one with mx.custom_function."
        )

    tie: Any = mx.custom_function(lambda *_: outputs)
    tie.vjp(refuse)
    tie.jvp(refuse)
    arrays = [value for value in inputs if isinstance(value, mx.array)]
    return list(tie(*arrays)) if arrays else outputs


def _require_length(argument: str, values: Sequence[object], expected: int) -> None:
    if not isinstance(values, Sized):
        raise TypeError(f"{argument} must be a list, even of one entry, not {values!r}")
    if len(values) != expected:
        raise ValueError(f"{argument} has {len(values)} entries, and the kernel names {expected}")


def _as_array(name: str, value: Any) -> mx.array:
    if isinstance(value, mx.array):
        return value
    if isinstance(value, Bytes):
        return value.array
    if isinstance(value, bool | int | float | complex) or any(
        hasattr(value, protocol) for protocol in ("__dlpack__", "__array__")
    ):
        return mx.array(value)
    raise ValueError(f"input '{name}' must be an array or a scalar, not {type(value).__name__}")


def _integers(argument: str, values: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{argument} must be a tuple of ints, not {values!r}") from None


def _shape(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = _integers("each of output_shapes", shape)
    if any(size < 0 or size not in _INT32 for size in sizes):
        raise ValueError(f"output_shapes holds {sizes}; sizes must lie in [0, 2**31)")
    return sizes


def _triple(argument: str, sizes: Sequence[int], least: int) -> Triple:
    sizes = _integers(argument, sizes)
    if len(sizes) != 3:
        raise TypeError(f"{argument} must have three sizes, not {sizes!r}")
    x, y, z = sizes
    if min(x, y, z) < least or max(x, y, z) not in _INT32:
        raise ValueError(f"{argument} is {(x, y, z)}; sizes must lie in [{least}, 2**31)")
    return x, y, z


def _template(
    template: Sequence[tuple[str, TemplateValue]] | None,
) -> list[tuple[str, TemplateValue]]:
    values: list[tuple[str, TemplateValue]] = []
    for pair in template or ():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"template must be a list of (name, value) pairs, not {template!r}")
        name, value = pair
        if not is_identifier(name):
            raise CompileError(f"template parameter {name!r} is not a Metal identifier")
        if isinstance(value, bool | mx.Dtype):
            values.append((name, value))
        elif isinstance(value, int) and int(value) in _INT32:
            values.append((name, int(value)))
        else:
            raise ValueError(
                f"template argument {name} must be a bool, a 32-bit int or a Dtype, not {value!r}"
            )
    return values
