"""Under MLX's tile and algorithm, the kit moves and multiplies no more than MLX does."""

import pytest

from bench import counts

SMALL = {
    "gemm": counts.dense("m3-max", 128, 192, 64, "bfloat16", "nt"),
    "ragged": counts.dense("m2", 67, 131, 45, "float32", "nn"),
    "split_k": counts.dense("m3-max", 16, 64, 512, "bfloat16", "nt"),
    "gemv": counts.dense("m3-max", 1, 64, 512, "bfloat16", "nt"),
    "gemv_wide": counts.dense("m3-max", 4, 32, 512, "bfloat16", "nt"),
    "nax_gemm": counts.dense("m5-max", 67, 131, 45, "bfloat16", "nn"),
    "nax_split_k": counts.dense("m5-max", 64, 64, 512, "bfloat16", "nt"),
}


@pytest.mark.parametrize(("name", "row"), SMALL.items(), ids=SMALL)
def test_within_the_limit(name, row):
    assert row.choice.split()[0] == {"ragged": "gemm"}.get(name, name)
    kit, stock = counts.count_all(row.kit), counts.count_all(row.stock)
    assert 0 < kit.device_bytes <= 1.05 * stock.device_bytes
    assert kit.mma_flops <= 1.05 * stock.mma_flops
    assert (counts.count(row.kit), counts.count(row.stock)) == (kit, stock), "sampling is exact"


def test_exit_status_follows_the_limit(monkeypatch, capsys):
    row = SMALL["gemm"]
    twice = row._replace(name="twice", kit=lambda run: (row.kit(run), row.kit(run)))
    monkeypatch.setattr(counts, "ROWS", [row, twice])
    assert counts.main(["--only", row.name]) == 0
    assert counts.main([]) == 1
    assert capsys.readouterr().out.endswith("MMA work: twice\n")
