"""What an Apple GPU's instructions cost, and how fast each chip is. None of it is our measurement.

Sources:
  MB   github.com/philipturner/metal-benchmarks, which timed single instructions on an M1 Max
  AGX  github.com/sbryngelson/AGXForge, which measured an M5 Pro
"""

from typing import NamedTuple


class Rate(NamedTuple):
    slots: int  # the cycles for which one of a core's schedulers is busy with a simdgroup
    covers: str
    source: str


RATES = {
    "float": Rate(1, "add, multiply, FMA, compare and select", "MB: FFMA32, FCMPSEL32"),
    "integer": Rate(1, "32-bit add, logic, compare and select", "MB: IADD32, BITWISE32"),
    "bfloat": Rate(1, "bfloat to or from float", "taken to be one move; half is free"),
    "device": Rate(1, "a load or store of up to 16 adjacent bytes", "taken to be one issue"),
    "threadgroup": Rate(1, "the same, in threadgroup memory", "taken to be one issue"),
    "stack": Rate(1, "the same, in a local array with a variable index", "taken to be one issue"),
    "tensor load": Rate(1, "the same, within a tensor operation", "taken to be one issue"),
    "branch": Rate(2, "a conditional branch", "taken to be a test and a jump"),
    "barrier": Rate(2, "a barrier, without the wait", "taken to be as a branch"),
    "shuffle": Rate(2, "a shuffle by xor or by a distance, or a broadcast", "MB: SHUFFLE_ROTATE32"),
    "shift": Rate(4, "a shift, a bit field, a count of bits", "MB: LSHIFT32, BITEXTRACT32"),
    "multiply": Rate(4, "a 32-bit multiply or multiply-add", "MB: IMAD32"),
    "convert": Rate(4, "integer to or from float, rounding", "MB: CONVERT, RINT32"),
    "exp2": Rate(4, "exp, exp2, log, log2", "MB: EXP2_32, LOG2_32"),
    "add64": Rate(4, "a 64-bit add, as in a moving pointer", "MB: IADD(64+32=64), IADD(64+64=64)"),
    "divide": Rate(6, "a float division or square root", "MB: DIV32"),
    "multiply32x32": Rate(8, "a full product, or a division by a constant", "MB: IMUL(32x32=64)"),
    "reduce": Rate(14, "simd_sum and its kin", "MB: SUM<F32>"),
    "multiply64": Rate(16, "a 64-bit multiply", "MB: IMUL(64x64=64)"),
    "mma": Rate(16, "an 8x8 matrix multiply-accumulate", "512 FMAs on 32 lanes; MB has 17 to 18"),
    "library": Rate(24, "sin, tanh, pow and the like", "MB: precise SIN32"),
    "indexed shuffle": Rate(30, "a shuffle from a lane that varies", "MB: SHUFFLE_RANDOM_SAME32"),
    "integer divide": Rate(40, "a division by a variable", "taken to be a reciprocal and fix-ups"),
}

SCHEDULERS = 4  # of a core, each with 32 lanes (MB)
# A simdgroup that is alone on its scheduler waits for its own results (MB: FFMA at an ILP of 4).
CYCLES_PER_LONE_SLOT = 2.75
TENSOR_FLOPS_PER_CYCLE = 1024  # of one core's neural accelerator (AGX)
INSTRUCTION_BYTES = 8  # taken to be typical


class Hardware(NamedTuple):
    cores: int
    hertz: float
    bytes_per_second: float


# The full-size parts. Clocks are MB's for the M1 and M2, AGX's for the M5, and others' reports
# between. Bandwidths are the advertised ones.
CHIPS = {
    name: Hardware(cores, 1e9 * gigahertz, 1e9 * gigabytes)
    for name, cores, gigahertz, gigabytes in (
        ("m1", 8, 1.278, 68),
        ("m1-pro", 16, 1.296, 200),
        ("m1-max", 32, 1.296, 400),
        ("m1-ultra", 64, 1.296, 800),
        ("m2", 10, 1.398, 100),
        ("m2-pro", 19, 1.398, 200),
        ("m2-max", 38, 1.398, 400),
        ("m2-ultra", 76, 1.398, 800),
        ("m3", 10, 1.4, 100),
        ("m3-pro", 18, 1.4, 150),
        ("m3-max", 40, 1.4, 400),
        ("m3-ultra", 80, 1.4, 800),
        ("m4", 10, 1.68, 120),
        ("m4-pro", 20, 1.68, 273),
        ("m4-max", 40, 1.68, 546),
        ("m5", 10, 1.62, 153),
        ("m5-pro", 20, 1.62, 307),
        ("m5-max", 40, 1.62, 614),
    )
}


def hardware(chip: str) -> Hardware:
    if chip not in CHIPS:
        raise ValueError(f"the profiler knows the speed of {', '.join(CHIPS)}, but not of {chip}")
    return CHIPS[chip]
