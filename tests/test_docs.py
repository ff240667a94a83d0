"""The manual's examples run and print what it says, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

import mlx_steelkit as sk
from mlx_steelkit.cli import main
from mlx_steelkit.runtime import tuning
from mlx_steelkit.sim.profiler.rates import RATES
from tests.support.processes import printed

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return [body for kind, body in FENCED.findall(read(page)) if kind == language]


def prose(page):
    return FENCED.sub("", read(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


# tests/sim/test_docs.py runs the simulator's pages.
@pytest.mark.sweep(keep=["README"])
@pytest.mark.parametrize(
    "page",
    [
        page.relative_to(ROOT).as_posix()
        for page in PAGES
        if blocks(page, "python") and page.name not in ("simulator.md", "finding-a-race.md")
    ],
)
def test_examples_print_what_the_page_says(page, tmp_path):
    # The developer's tuning results and verdicts stay out, but the simulator's builds are reused.
    setup = (
        "import pathlib, mlx_steelkit.runtime.tuning as t, mlx_steelkit.runtime.verdicts as v\n"
        f"t.folder = v.folder = lambda: pathlib.Path({str(tmp_path)!r})\n"
    )
    output = printed(setup + "".join(blocks(page, "python")), STEELKIT_POLICY="auto")
    assert output and output == "".join(blocks(page, "text")).strip()


def test_the_explain_transcript(capsys):
    (transcript,) = blocks("docs/commands.md", "console")
    command, _, output = transcript.removeprefix("$ steelkit ").partition("\n")
    assert main(shlex.split(command)) == 0
    assert capsys.readouterr().out == output


def test_the_profilers_weights():
    listed = re.findall(r"^\| `(.*)` \| (\d+) \|", read("docs/profiling.md"), re.MULTILINE)
    assert listed == [(kind, str(rate.slots)) for kind, rate in RATES.items()]


def test_the_tuning_file_is_read(capsys):
    (name,) = re.findall(r"`(m3-max-\S+\.json)`", read("docs/routing.md"))
    (entry,) = blocks("docs/routing.md", "json")
    tuning.folder().mkdir()
    (tuning.folder() / name).write_text(entry)
    assert main(["explain", "linear", "512x4096x4096", "--chip", "m3-max"]) == 0
    assert "tuned on this chip" in capsys.readouterr().out


@pytest.mark.parametrize(("module", "page"), [(sk, "api.md"), (sk.sim, "simulator.md")])
def test_every_public_name_is_documented(module, page):
    code = " ".join(re.findall(r"`([^`]+)`", prose(f"docs/{page}")))
    assert set(module.__all__) <= set(re.findall(r"\w+", code))


def test_every_public_name_is_offered_for_completion():
    assert set(sk.__all__) <= set(dir(sk))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
