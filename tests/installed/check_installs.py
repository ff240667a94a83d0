"""The package as users get it: installed into a new environment, and run outside the checkout.

These download packages, so `make check-install` runs them and `make test` does not.
"""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PRODUCT = """
import mlx_steelkit as sk, mlx.core as mx
assert "site-packages" in sk.__file__
with sk.simulate() as run:
    y = sk.matmul(mx.ones((20, 30)), mx.ones((30, 40)))
assert (y == 30).all() and run.launches[0].plan.layer == "steel"
"""


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, with_pip=True)

    def run(self, program, *arguments, check=True):
        variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        done = subprocess.run(
            [self.folder / "bin" / program, *arguments],
            cwd=self.folder,
            env=variables | {"STEELKIT_CACHE_DIR": str(self.folder / "cache")},
            capture_output=True,
            text=True,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": str(wheel), "sdist": str(sdist), "git": f"git+{ROOT.as_uri()}"}


@pytest.fixture(scope="module")
def complete(tmp_path_factory, sources):
    environment = Environment(tmp_path_factory.mktemp("complete"))
    environment.run("pip", "install", f"{sources['wheel']}[cpu]")
    return environment


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_headers_ship_inside(complete, sources, kind):
    complete.run("pip", "uninstall", "--yes", "mlx-steelkit")
    complete.run("pip", "install", "--no-deps", sources[kind])
    complete.run("python", "-c", PRODUCT)
    emitted = complete.run("steelkit", "emit", "linear", "512x512x512", "--chip", "h100", "--json")
    assert "wgmma" in json.loads(emitted.stdout)["source"]


def test_a_kernel_authors_first_steps(complete, sources):
    complete.run("pip", "install", "--force-reinstall", "--no-deps", sources["wheel"])
    folder = Path(complete.run("steelkit", "include-dir").stdout.strip())
    assert (folder / "steelkit/gemm/loader.h").is_file() and (folder.parent / "py.typed").is_file()
    assert "matches MLX" in complete.run("python", ROOT / "examples/gemm.py").stdout


@pytest.mark.skipif(sys.platform != "linux", reason="MLX always has its back end on a Mac")
def test_errors_name_the_missing_extra(tmp_path, sources):
    bare = Environment(tmp_path)
    bare.run("pip", "install", sources["wheel"])
    assert "[cpu]" in bare.run("python", "-c", PRODUCT, check=False).stderr.splitlines()[-1]

    bare.run("pip", "install", "mlx[cpu]")
    assert "[sim]" in bare.run("python", "-c", PRODUCT, check=False).stderr.splitlines()[-1]
    assert "[lm]" in bare.run("steelkit", "demo", check=False).stderr
    bare.run("steelkit", "explain", "matmul", "64x64x64", "--chip", "m1")
