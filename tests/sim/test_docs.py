"""The simulator's pages run as written, and print what they say."""

import re
from pathlib import Path

import pytest

from tests.support.processes import python

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.sweep(keep=["simulator"])
@pytest.mark.parametrize("page", ["finding-a-race.md", "simulator.md"])
def test_page(page, tmp_path):
    text = (DOCS / page).read_text(encoding="utf-8")
    code, output = (
        "".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))
        for language in ("python", "text")
    )
    script = tmp_path / "row_sum.py"
    script.write_text(code)
    result = python(script)
    assert result.returncode == 0, result.stderr
    assert output and result.stdout.replace(str(script), script.name) == output
