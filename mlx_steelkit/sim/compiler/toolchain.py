"""The clang and linkers inside the `ziglang` package, and their flags for each host."""

import functools
import importlib.util
import platform
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Target:
    """A host, or GPU. `cpu` is "x86_64" or "aarch64", and `system` is "linux" or "macos"."""

    cpu: str
    system: str

    @property
    def flags(self) -> list[str]:
        if self == GPU:
            # Without -S, the driver looks for NVIDIA's assembler.
            architecture = ["-march=sm_90", "--cuda-feature=+ptx80", "-S"]
            return ["--target=nvptx64-nvidia-cuda", *architecture, "-nostdinc", "-fno-exceptions"]
        if self.system == "macos":
            flags = [f"--target={self.cpu}-apple-macos14"]
        else:
            flags = [f"--target={self.cpu}-linux-gnu", "-fno-plt"]
        flags += ["-march=x86-64-v3"] if self.cpu == "x86_64" else ["-mno-outline-atomics"]
        return [*flags, "-fPIC", "-nostdinc", "-fno-stack-protector", "-fno-exceptions"]

    @property
    def libc_flags(self) -> list[str]:
        """Finds the C library's headers, which ziglang carries for every host."""
        lib = zig().parent / "lib"
        family = "x86" if self.cpu == "x86_64" else self.cpu
        linux = [f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any"]
        names = ["any-darwin-any"] if self.system == "macos" else linux
        folders = [lib / "include", *(lib / "libc" / "include" / name for name in names)]
        version = [] if self.system == "macos" else ["-D__GLIBC_MINOR__=28"]
        return [*version, *(f"-isystem{folder}" for folder in folders)]

    def link(self, objects: Sequence[Path], library: Path) -> None:
        """Undefined symbols are left for the loader, which finds them in the process."""
        if self.system == "linux":
            run(["ld.lld", "-shared", "-Bsymbolic", "--threads=1", *objects, "-o", library])
            return
        scratch = objects[0].parent
        run([
            "build-lib", "-dynamic", "-target", f"{self.cpu}-macos.14.0", *objects,
            "-fallow-shlib-undefined", "-fno-compiler-rt", "-fno-ubsan-rt", "-fstrip",
            "--cache-dir", scratch, "--global-cache-dir", scratch, f"-femit-bin={library}",
        ])  # fmt: skip


# LLVM has no public target for Apple's GPUs. This one also keeps address spaces apart, and its
# optimiser works on scalars.
GPU = Target("nvptx64", "cuda")


@functools.cache
def host() -> Target:
    cpu = {"x86_64": "x86_64", "arm64": "aarch64", "aarch64": "aarch64"}.get(platform.machine())
    system = {"linux": "linux", "darwin": "macos"}.get(sys.platform)
    if cpu is None or system is None:
        raise RuntimeError(
            "the simulator runs on Linux and macOS, on x86-64 and arm64, "
            f"not on {sys.platform} on {platform.machine()}"
        )
    cpuinfo = Path("/proc/cpuinfo")
    if cpu == "x86_64" and cpuinfo.exists() and "avx2" not in cpuinfo.read_text():
        raise RuntimeError("the simulator needs AVX2, which this processor lacks")
    return Target(cpu, system)


def zig() -> Path:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise ImportError(
            "the simulator's compiler is not installed: pip install 'mlx-steelkit[sim]' "
            "(the [cpu] extra includes it)"
        )
    return Path(spec.origin).parent / "zig"


def attempt(arguments: Sequence[str | Path], source: str = "") -> subprocess.CompletedProcess[str]:
    """Text is Latin-1 on both sides, so that a character is a byte and columns agree."""
    command = [zig(), *arguments]
    return subprocess.run(command, input=source, capture_output=True, encoding="latin-1")


def run(arguments: Sequence[str | Path], source: str = "") -> str:
    """For steps that no kernel should be able to fail."""
    result = attempt(arguments, source)
    if result.returncode:
        raise RuntimeError(f"the simulator's compiler failed:\n{result.stderr[-4000:]}")
    return result.stdout
