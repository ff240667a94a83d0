"""On CUDA, MLX keeps small arrays where the GPU reads slowly. The CPU shows only the remedy."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest

from mlx_steelkit.core.quirks.residency import lasting, resident


@pytest.fixture
def as_on_cuda(monkeypatch):
    monkeypatch.setattr(mx.cuda, "is_available", lambda: True)
    monkeypatch.setattr(mx, "gpu", mx.cpu)
    with mx.stream(mx.cpu):
        yield


@pytest.mark.usefixtures("as_on_cuda")
@pytest.mark.parametrize("shape", [(), (2, 3)], ids=str)
def test_a_small_array_moves_to_a_page_of_its_own(shape):
    mx.eval(x := mx.random.normal(shape))
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(moved := resident(x))
    assert mx.get_peak_memory() - before >= 4096
    assert moved.shape == shape and mx.array_equal(moved, x)


@pytest.mark.usefixtures("as_on_cuda")
def test_a_lasting_array_serves_other_threads():
    with ThreadPoolExecutor(1) as other:
        with pytest.raises(RuntimeError, match="thread"):
            other.submit(mx.eval, resident(mx.array(3))).result()
        assert other.submit(lasting(mx.array(3)).item).result() == 3


def test_other_arrays_stay_where_they_are(request):
    small, page = mx.array(3), mx.zeros(1024)
    with mx.stream(mx.cpu):
        assert resident(small) is lasting(small) is small
    request.getfixturevalue("as_on_cuda")
    assert resident(page) is lasting(page) is page
