"""The function that MLX writes around a kernel's body, and the entry point that calls it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

TemplateValue = bool | int | mx.Dtype

# Smaller inputs are passed in the constant address space.
DEVICE_INPUT_SIZE = 8

# In the order in which MLX declares them.
ATTRIBUTES = {
    "dispatch_quadgroups_per_threadgroup": "uint",
    "dispatch_simdgroups_per_threadgroup": "uint",
    "dispatch_threads_per_threadgroup": "uint3",
    "grid_origin": "uint3",
    "grid_size": "uint3",
    "quadgroup_index_in_threadgroup": "uint",
    "quadgroups_per_threadgroup": "uint",
    "simdgroup_index_in_threadgroup": "uint",
    "simdgroups_per_threadgroup": "uint",
    "thread_execution_width": "uint",
    "thread_index_in_quadgroup": "uint",
    "thread_index_in_simdgroup": "uint",
    "thread_index_in_threadgroup": "uint",
    "thread_position_in_grid": "uint3",
    "thread_position_in_threadgroup": "uint3",
    "threadgroup_position_in_grid": "uint3",
    "threadgroups_per_grid": "uint3",
    "threads_per_grid": "uint3",
    "threads_per_simdgroup": "uint",
    "threads_per_threadgroup": "uint3",
}

# What a body can ask for about an input: suffix, element type, and pointer or reference.
_EXTRAS = (("shape", "int", "*"), ("strides", "int64_t", "*"), ("ndim", "int", "&"))


@dataclass(frozen=True)
class Definition:
    """The arguments of `metal_kernel` that decide the source."""

    name: str
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    source: str
    header: str
    atomic_outputs: bool


class Operand(NamedTuple):
    """As much of an input as the signature depends on."""

    dtype: mx.Dtype
    scalar: bool
    small: bool

    @classmethod
    def of(cls, array: mx.array, constant: bool = False) -> "Operand":
        return cls(array.dtype, array.ndim == 0, constant or array.size < DEVICE_INPUT_SIZE)


class Parameter(NamedTuple):
    """One buffer. `role` is "input", "output", or an extra of input number `operand`."""

    name: str
    role: str
    operand: int
    space: str
    element: str
    declarator: str

    @property
    def type(self) -> str:
        return f"{'' if self.role == 'output' else 'const '}{self.space} {self.element}"


def type_name(dtype: mx.Dtype) -> str:
    name = str(dtype).rpartition(".")[2]
    return {"float32": "float", "float64": "double", "bool": "bool"}.get(name, name + "_t")


class Signature:
    """One variant of a kernel: its buffers and its text."""

    def __init__(
        self,
        definition: Definition,
        operands: Sequence[Operand],
        output_dtypes: Sequence[mx.Dtype],
        template: Sequence[tuple[str, TemplateValue]],
    ) -> None:
        self.definition = definition
        self.template = template
        self.parameters = _parameters(definition, operands, output_dtypes)
        self.attributes = [name for name in ATTRIBUTES if name in definition.source]

        words = ["custom_kernel", definition.name]
        words += [_name_of(value) for _, value in template]
        words += [
            type_name(dtype) + ("s" if scalar else "c" if small else "")
            for dtype, scalar, small in operands
        ]
        words += map(type_name, output_dtypes)
        self.name = "_".join(words)

    @property
    def text(self) -> str:
        """What MLX hands to Metal after its preamble."""
        definition = self.definition
        return definition.header + self._opening() + definition.source + self._closing()

    @property
    def program(self) -> str:
        """`text` with an entry point, and with #line directives that name its parts."""
        buffers = [f"__sim_buffer({index})" for index in range(len(self.parameters))]
        return self._program("__sim_entry()", buffers)

    @property
    def program_of_buffers(self) -> str:
        """The same, where the entry point takes the buffers as its arguments."""
        buffers = [f"buffer{index}" for index in range(len(self.parameters))]
        declared = (
            f"{parameter.type}* __restrict {buffer}"
            for parameter, buffer in zip(self.parameters, buffers, strict=True)
        )
        return self._program(f"entry({', '.join(declared)})", buffers)

    def _program(self, heading: str, buffers: Sequence[str]) -> str:
        entry = self._entry(heading, buffers)
        header, source = self.definition.header, self.definition.source
        # A header with no final newline runs into the signature, as it does on a Mac.
        header += '#line 1 "<signature>"\n' if not header or header.endswith("\n") else ""
        return (
            f'#line 1 "<header>"\n{header}{self._opening()}#line 1 "<source>"\n{source}\n'
            f'#line 1 "<generated>"\n__sim_reached_end();{self._closing()}{entry}'
        )

    def _opening(self) -> str:
        text = ""
        if self.template:
            declared = (f"{_kind_of(value)} {name}" for name, value in self.template)
            text = f"template <{', '.join(declared)}>\n"
        lines = [
            f"  {parameter.type}{parameter.declarator} {parameter.name} [[buffer({index})]]"
            for index, parameter in enumerate(self.parameters)
        ]
        lines += [f"  {ATTRIBUTES[name]} {name} [[{name}]]" for name in self.attributes]

        # With no attributes MLX counts buffers without the extras, and so closes the list early
        # when there are extras and several outputs. That cannot compile, here or on a Mac.
        named = len(self.definition.input_names) + len(self.definition.output_names)
        first_output = len(self.parameters) - len(self.definition.output_names)
        last = len(lines) - 1 if self.attributes else max(named - 1, first_output)
        ends = (",\n" if index < last else ") {\n" for index in range(len(lines)))
        return f"{text}[[kernel]] void {self.name}(\n" + "".join(map(str.__add__, lines, ends))

    def _closing(self) -> str:
        if not self.template:
            return "\n}\n"
        return (
            f'\n}}\n\ntemplate [[host_name("{self.name}")]] [[kernel]] '
            f"decltype({self._instance()}) {self._instance()};\n"
        )

    def _instance(self) -> str:
        values = ", ".join(_text_of(value) for _, value in self.template)
        return f"{self.name}<{values}>" if self.template else self.name

    def _entry(self, heading: str, buffers: Sequence[str]) -> str:
        arguments = [
            f"{'*' * (parameter.declarator == '&')}({parameter.type}*){buffer}"
            for parameter, buffer in zip(self.parameters, buffers, strict=True)
        ]
        arguments += [f"__sim::{name}()" for name in self.attributes]
        call = f"{self._instance()}({', '.join(arguments)})"
        # A fault before the body's first statement, such as a stack overflow, is placed there.
        return f'#line 1 "<source>"\nextern "C" void {heading} {{ {call}; }}\n'


def is_identifier(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) is not None


def _parameters(
    definition: Definition, operands: Sequence[Operand], output_dtypes: Sequence[mx.Dtype]
) -> list[Parameter]:
    parameters = []
    for index, (name, operand) in enumerate(zip(definition.input_names, operands, strict=True)):
        space = "constant" if operand.small else "device"
        element, declarator = type_name(operand.dtype), "&" if operand.scalar else "*"
        parameters.append(Parameter(name, "input", index, space, element, declarator))
        parameters += [
            Parameter(f"{name}_{extra}", extra, index, "constant", element, declarator)
            for extra, element, declarator in _EXTRAS
            if not operand.scalar and f"{name}_{extra}" in definition.source
        ]
    for index, (name, dtype) in enumerate(zip(definition.output_names, output_dtypes, strict=True)):
        element = f"atomic<{type_name(dtype)}>" if definition.atomic_outputs else type_name(dtype)
        parameters.append(Parameter(name, "output", index, "device", element, "*"))
    return parameters


def _kind_of(value: TemplateValue) -> str:
    return "typename" if isinstance(value, mx.Dtype) else type(value).__name__


def _text_of(value: TemplateValue) -> str:
    return type_name(value) if isinstance(value, mx.Dtype) else str(int(value))


def _name_of(value: TemplateValue) -> str:
    return "ft"[value] if isinstance(value, bool) else _text_of(value).replace("-", "_")
