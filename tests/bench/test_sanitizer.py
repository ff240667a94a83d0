"""The sanitizer command's plans and verdicts. Only a GPU can run the tools themselves."""

import pytest

from bench import sanitizer
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.families import FAMILIES

BANNER = "========= COMPUTE-SANITIZER\n"
SUMMARY = "========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)\n"


def race(kernel):
    return (
        f"========= Error: Race reported between Write access at {kernel}+0x10\n"
        f"=========     and Write access at {kernel}+0x10 [4 hazards]\n=========\n"
    )


@pytest.mark.parametrize(
    ("output", "log", "expected"),
    [
        (sanitizer.FINISHED, race("steelkit_a_planted"), []),
        (sanitizer.FINISHED, "", ["was missed"]),
        (sanitizer.FINISHED, race("steelkit_a") + race("steelkit_a_planted"), ["steelkit_a+"]),
        ("3 results were wrong", "", ["3 results"]),
        ("", "========= Error: Device not supported\n", ["not supported", "Not every plan"]),
    ],
)
def test_only_a_caught_plant_and_nothing_else_passes(output, log, expected):
    found = sanitizer.faults(output, BANNER + log + SUMMARY)
    assert all(text in each for text, each in zip(expected, found, strict=True))


def test_each_instructions_report_comes_once_and_before_the_planted_one():
    first, second = race("steelkit_a"), race("steelkit_a").replace("0x10", "0x20")
    log = race("steelkit_a_planted") + first + second + first.replace("4 hazards", "9 hazards")
    text = sanitizer.summary(sanitizer.FINISHED, log)
    assert text.startswith("FAILED, with 2 reports")
    assert text.index("a+0x10") < text.index("a+0x20") < text.index("a_planted")


def test_every_kind_of_kernel_is_in_a_group():
    chip = parse_chip("h100")
    kinds = {(x.kernel, x.loop) for plans in sanitizer.groups(chip).values() for x in plans}
    assert kinds >= {(x.kernel, x.loop) for family in FAMILIES for x in family.catalogue(chip)}
