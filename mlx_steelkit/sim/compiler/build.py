"""The steps from Metal source to a shared library, and their disk cache.

    preprocess -> dialect -> parse (with repairs) -> lint -> LLVM IR
               -> layout, instrument, convergence -> optimise -> batching -> object -> link

The standard library and MLX's preamble take the first two steps once, and are precompiled.
"""

import functools
import json
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from ...core import cache
from ..places import Place
from ..run import MacOS
from . import (
    batching,
    convergence,
    diagnostics,
    dialect,
    instrument,
    ir,
    layout,
    lint,
    repairs,
    toolchain,
)
from .diagnostics import PREAMBLE_LINE, Finding, Refusal
from .tokens import Listing, Source
from .toolchain import Target

_PACKAGE = Path(__file__).parents[1]
INCLUDE = _PACKAGE / "include"

_LANGUAGE = [
    "-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-cl-single-precision-constant", "-undef",
    "-Xclang", "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space,"
    "+__opencl_c_program_scope_global_variables,+__cl_clang_bitfields",
    "-Xclang", "-fbfloat16-excess-precision=none", "-fsigned-char", "-fno-math-errno",
    # What a GPU tolerates, clang must not treat as unreachable.
    "-fno-strict-aliasing", "-fwrapv", "-fno-finite-loops", "-fno-strict-float-cast-overflow",
    "-ffp-contract=off", "-fno-threadsafe-statics", "-Xclang", "-fstack-clash-protection",
    "-fno-discard-value-names", "-Wno-everything", "-Werror=c++11-narrowing",
    "-Werror=address-of-temporary", "-Werror=return-mismatch",
]  # fmt: skip
_CHECKED = [
    "-O0", "-gline-tables-only", "-ftrivial-auto-var-init=pattern",
    "-Xclang", "-fsanitize=array-bounds,integer-divide-by-zero",
    "-Xclang", "-fsanitize-recover=array-bounds,integer-divide-by-zero",
]  # fmt: skip
_UNCHECKED = ["-O2", "-Xclang", "-disable-llvm-passes"]
_PLAIN_ERRORS = ["-fno-caret-diagnostics", "-fno-color-diagnostics", "-ferror-limit=0"]


@dataclass(frozen=True)
class Module:
    """A compiled kernel, whose entry point is __sim_entry."""

    library: Path
    variables: list[layout.Variable]
    listing: Listing


def kernel(program: str, macos: MacOS, checked: bool, target: Target | None = None) -> Module:
    """Raises Refusal for what Metal would not compile."""
    target = target or toolchain.host()
    library = entry(".so", program, macos, checked, target)
    notes = library.with_suffix(".json")
    if is_intact(library) and is_intact(notes):
        variables, lines = json.loads(notes.read_bytes())
        return Module(library, [layout.Variable(*fields) for fields in variables], Listing(lines))

    code, variables, listing = lower(program, macos, checked, target)
    link(code, checked, target, library)
    publish(notes, json.dumps([variables, listing.lines]).encode())
    return Module(library, variables, listing)


def link(code: str, checked: bool, target: Target, library: Path) -> None:
    """From LLVM IR to a cache entry. Checked code is not optimised."""
    with tempfile.TemporaryDirectory() as folder:
        compiled, linked = Path(folder, "kernel.o"), Path(folder, "kernel.so")
        _assemble(code, checked, target, compiled)
        target.link([compiled], linked)
        publish(library, linked.read_bytes())


def runtime_library(target: Target | None = None) -> Path:
    target = target or toolchain.host()
    library = entry(".so", "runtime", target)
    if not is_intact(library):
        with tempfile.TemporaryDirectory() as folder:
            objects = []
            for file in sorted((_PACKAGE / "runtime").iterdir()):
                if file.suffix in (".cpp", ".S"):
                    objects.append(Path(folder, f"{file.stem}.o"))
                    flags = [*target.flags, *target.libc_flags, f"-I{INCLUDE}", "-O2"]
                    flags += ["-std=c++20", "-fwrapv", "-fno-strict-aliasing", "-fno-rtti"]
                    toolchain.run(["clang", *flags, "-c", file, "-o", objects[-1]])
            target.link(objects, Path(folder, "runtime.so"))
            publish(library, Path(folder, "runtime.so").read_bytes())
    return library


def lower(
    program: str, macos: MacOS, checked: bool, target: Target
) -> tuple[str, list[layout.Variable], Listing]:
    """To LLVM IR that is not yet optimised."""
    version = macos.metal
    macros, precompiled = _preamble(version, checked, target)
    flags: list[str | Path] = [f"-D__SIM_MACOS={macos.release}"]
    flags += ["-D__SIM_PROFILED"] if target == toolchain.GPU else []
    flags += ["-D__HAVE_INT4B_FORMAT_TYPE__"] if macos.release >= 2604 else []
    flags += ["-D__HAVE_TENSOR_MULTIPLANE__"] if macos.release >= 2700 else []
    # Not by -include, which cannot take a path with a quote in it.
    source = Source(_preprocess(macros.read_text("latin-1") + program, version, flags))
    _refuse(diagnostics.unmatched_brace(source), source)
    translation = dialect.translate(source, version, checked)
    _refuse(translation.findings, source)

    clang = [*_frontend(checked, target), "-include-pch", precompiled]
    _refuse(lint.check(_syntax_tree(source, clang), source, version), source)

    emitted = toolchain.attempt([*clang, "-S", "-emit-llvm", "-", "-o", "-"], source.render())
    if emitted.returncode:
        _refuse_for(emitted.stderr, source)
    module = ir.Module(emitted.stdout)
    module.lines = {
        number: line
        for number, line in module.lines.items()
        if line < PREAMBLE_LINE and line not in source.library_lines
    }
    variables, findings = layout.place(module, translation.variables)
    _refuse(findings + _undefined_functions(module, source), source)

    if checked:
        instrument.instrument(module)
    convergence.track_paths(module, checked)
    return module.render(metadata=not checked), variables, source.listing()


def _assemble(code: str, checked: bool, target: Target, output: Path) -> None:
    clang = _backend(checked, target)
    if not checked and "@__sim_mma(" in code:
        code = _batched(code, target)
        clang += ["-Xclang", "-disable-llvm-passes"]
    toolchain.run([*clang, "-c", "-o", output], code)


def _batched(code: str, target: Target) -> str:
    optimise = ["-fno-discard-value-names", "-S", "-emit-llvm", "-o", "-"]
    module = ir.Module(toolchain.run([*_backend(False, target), *optimise], code))
    batching.batch_mmas(module)
    return module.render(metadata=True)


def _backend(checked: bool, target: Target) -> list[str]:
    return ["clang", *target.flags, "-O0" if checked else "-O2", "-w", "-x", "ir", "-"]


def _frontend(checked: bool, target: Target) -> list[str | Path]:
    mode = _CHECKED if checked else _UNCHECKED
    # The cache's own digests stand in for clang's check of timestamps.
    unvalidated = ["-Xclang", "-fno-validate-pch"]
    return ["clang", *target.flags, *_LANGUAGE, *mode, *_PLAIN_ERRORS, *unvalidated]


def _preprocess(text: str, version: int, flags: list[str | Path]) -> str:
    standard = "-std=c++17" if version >= 400 else "-std=c++14"
    command = ["clang", "-E", "-x", "c++", standard, "-nostdinc", "-w", *_PLAIN_ERRORS]
    command += ["--target=aarch64-none-elf"]  # so that no host's macros show
    as_bytes = text.encode(errors="replace").decode("latin-1")
    result = toolchain.attempt([*command, f"-isystem{INCLUDE}", *flags, "-"], as_bytes)
    if result.returncode:
        errors = diagnostics.parse(result.stderr)
        if not errors:
            raise RuntimeError(f"the simulator's preprocessor failed:\n{result.stderr}")
        raise Refusal([(Place(error.file, error.line, ""), error.message) for error in errors])
    return result.stdout


def _syntax_tree(source: Source, clang: list[str | Path]) -> str:
    dump = ["-fsyntax-only", "-Xclang", "-ast-dump", "-fdiagnostics-print-source-range-info", "-"]
    while (result := toolchain.attempt([*clang, *dump], source.render())).returncode:
        if not repairs.repair(source, diagnostics.parse(result.stderr)):
            _refuse_for(result.stderr, source)
    return result.stdout


def _undefined_functions(module: ir.Module, source: Source) -> list[Finding]:
    findings = []
    for symbol in module.undefined():
        names = (token for token in source.tokens if f"{len(token.text)}{token.text}" in symbol)
        name = max(names, key=lambda token: symbol.find(token.text), default=source.tokens[0])
        findings.append(Finding(name.line, f"'{name.text}' is called but never defined"))
    return findings


def _refuse(findings: list[Finding], source: Source) -> None:
    if findings:
        raise Refusal.of(findings, source.listing())


def _refuse_for(output: str, source: Source) -> None:
    errors = diagnostics.parse(output)
    _refuse([diagnostics.finding(error, source.library_lines) for error in errors], source)
    raise RuntimeError(f"the simulator's compiler failed:\n{output[-4000:]}")


def _preamble(version: int, checked: bool, target: Target) -> tuple[Path, Path]:
    """The macros and the precompiled declarations that MLX puts before every kernel."""
    macros = entry(".h", version, checked, target)
    precompiled = macros.with_suffix(".pch")
    if is_intact(macros) and is_intact(precompiled):
        return macros, precompiled

    text = (INCLUDE / "msl" / "preamble.h").read_text()
    flags: list[str | Path] = [f"-isystem{mlx_include()}", "-D__METAL__"]
    flags += [f"-D__METAL_VERSION__={version}", f"-D__SIM_CHECKED={int(checked)}"]
    source = Source(_preprocess(text, version, flags))
    dialect.translate(source, version, checked)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "preamble.pch")
        emit: list[str | Path] = ["-c", "-Xclang", "-emit-pch", "-", "-o", output]
        toolchain.run(
            [*_frontend(checked, target), *emit], f"#line {PREAMBLE_LINE}\n{source.render()}"
        )
        publish(precompiled, output.read_bytes())
    publish(macros, _preprocess(text, version, [*flags, "-dM"]).encode("latin-1"))
    return macros, precompiled


def mlx_include() -> Path:
    """Where the installed MLX keeps its headers."""
    folder = Path(mx.__file__).parent / "include"
    if not (folder / "mlx/backend/metal/kernels/utils.h").exists():
        raise RuntimeError(f"the simulator needs MLX's Metal headers, and {folder} has none")
    return folder


def entry(suffix: str, *parts: object) -> Path:
    return cache.folder("simulator") / (cache.digest(_fingerprint(), *parts) + suffix)


@functools.cache
def _fingerprint() -> str:
    """Everything besides its source that a compiled kernel depends on."""
    folders = (INCLUDE, _PACKAGE / "runtime", _PACKAGE / "compiler")
    files = (file for folder in folders for file in sorted(folder.rglob("*")))
    contents = [file.read_bytes() for file in files if file.is_file() and file.suffix != ".pyc"]
    return cache.digest(contents, vars(mx)["__version__"], toolchain.zig().stat().st_size)


def publish(path: Path, content: bytes) -> None:
    """A checksum goes beside each entry, since loading a damaged library would crash."""
    for file, data in ((path, content), (_checksum_file(path), _checksum(content))):
        with cache.publishing(file) as scratch:
            scratch.write_bytes(data)


def is_intact(path: Path) -> bool:
    try:
        return _checksum_file(path).read_bytes() == _checksum(path.read_bytes())
    except OSError:
        return False


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.crc")


def _checksum(content: bytes) -> bytes:
    return f"{len(content)} {zlib.crc32(content)}".encode()
