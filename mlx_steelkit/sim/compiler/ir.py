"""Just enough of LLVM's text form to insert calls. The ziglang pin keeps its syntax fixed."""

import re
from dataclasses import dataclass

NAME = r'(?:[-\w.$]+|"[^"]*")'
LABEL = re.compile(rf"({NAME}):")  # the line that starts a basic block
TARGET = re.compile(rf"label %({NAME})")  # of a branch
_FUNCTION = re.compile(rf"^(define [^@\n]*@({NAME})\(.*)\n((?:.*\n)*?)\}}$", re.MULTILINE)
_LOCATION = re.compile(r"^!(\d+) = (?:distinct )?!DILocation\(line: (\d+)", re.MULTILINE)
_METADATA = re.compile(
    r"^(?:!|  call void @llvm.experimental.noalias).*\n|,? ![\w.]+ !\d+", re.MULTILINE
)
_WIDE_ALIGNMENT = re.compile(r"( = alloca .*| c\".*\")|\balign \d\d+")
_CALLEE = re.compile(rf"\bcall [^@%]*(?:%{NAME} )?@({NAME})\(")


@dataclass
class Function:
    name: str
    heading: str
    body: list[str]


class Module:
    def __init__(self, text: str) -> None:
        pieces = _FUNCTION.split(text)
        self._between = pieces[0::4]
        self.functions = [
            Function(name, heading, body.splitlines())
            for heading, name, body in zip(pieces[1::4], pieces[2::4], pieces[3::4], strict=True)
        ]
        self._declarations: list[str] = []
        self.lines = {number: int(line) for number, line in _LOCATION.findall(pieces[-1])}

    def line(self, instruction: str) -> int:
        """The source line of an instruction, or 0."""
        _, found, rest = instruction.rpartition("!dbg !")
        return self.lines.get(rest.partition(",")[0], 0) if found else 0

    def declare(self, *declarations: str) -> None:
        self._declarations += (f"declare {declaration}\n" for declaration in declarations)

    def constant(self, content: bytes) -> str:
        """Adds an array of bytes, and returns its name."""
        name = f"@sim.constant.{len(self._declarations)}"
        text = "".join(f"\\{byte:02X}" for byte in content)
        self._declarations.append(f'{name} = private constant [{len(content)} x i8] c"{text}"\n')
        return name

    def undefined(self) -> list[str]:
        """The C++ functions that are called but have no body."""
        return re.findall(r"^declare [^@\n]*@(_Z\w+)\(", "".join(self._between), re.MULTILINE)

    def render(self, metadata: bool, host: bool = True) -> str:
        texts = ["\n".join([f.heading, *f.body, "}"]) for f in self.functions]
        text = "".join(map(str.__add__, self._between, [*texts, ""]))
        text = text if metadata else _METADATA.sub("", text)
        # MLX aligns host memory to 8 bytes only, where an aligned vector move would trap.
        text = _WIDE_ALIGNMENT.sub(lambda found: found[1] or "align 8", text) if host else text
        return text + "".join(self._declarations)


def callee(instruction: str) -> str | None:
    found = _CALLEE.search(instruction) if "call " in instruction else None
    return found[1] if found else None
