import json

import pytest

from mlx_steelkit.cli import main
from tests.support.machines import edited_header


@pytest.fixture
def steelkit(capsys):
    """Runs a command line, checks its exit status, and returns what it printed."""

    def run(line, *more, status=0):
        try:
            found = main([*line.split(), *map(str, more)])
        except SystemExit as stop:
            found = stop.code
        printed = capsys.readouterr()
        assert found == status, printed
        if "--json" in line and status != 2:
            report = json.loads(printed.out)
            assert report["ok"] == (status == 0)
            return report
        return printed

    return run


@pytest.fixture
def wrong_sums():
    """Opens a block in which the staged loop's sums are wrong."""
    edit = "gemm/mma.h", "Fragment::of(0.0f, 0.0f)", "Fragment::of(0.0f, 1.0f)"
    return lambda: edited_header(*edit)


@pytest.fixture(scope="module")
def quantized_folder(model_folder, tmp_path_factory):
    """The same in mxfp4, but for the layer with 48 inputs."""
    from mlx_lm import convert

    folder = tmp_path_factory.mktemp("quantized") / "model"
    convert(str(model_folder), str(folder), quantize=True, q_mode="mxfp4")
    return folder
