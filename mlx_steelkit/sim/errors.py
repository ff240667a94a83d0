"""What the simulator raises."""

from dataclasses import dataclass

Triple = tuple[int, int, int]


class CompileError(RuntimeError):
    """Source or a launch that Metal would refuse. `file` and `line` place the first error."""

    def __init__(self, message: str, file: str | None = None, line: int | None = None) -> None:
        super().__init__(message)
        self.file = file
        self.line = line


@dataclass(eq=False)
class KernelFault(RuntimeError):
    """A kernel did something undefined. Fields that do not apply to `kind` are None."""

    message: str
    kind: str
    kernel: str
    file: str | None = None
    line: int | None = None
    threadgroup: Triple | None = None
    thread: int | None = None
    buffer: str | None = None
    index: int | None = None

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.message, self.kind, self.kernel), self.__dict__
