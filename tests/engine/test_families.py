"""Every causal family of transformers, loaded with from_pretrained, against plain PyTorch."""

import random

import families
import pytest
import sweep
import torch
import transformers
from sweep import COLUMNS

KNOWN = [family for family in families.NAMED if family in families.names()]
SAMPLE = sorted(random.Random(0).sample([name for name in families.names() if name not in KNOWN], 4))


def expected(family, column):
    return "dense" if column.endswith("ep") and family == "qwen3_5_text" else "exact"


def together(name):
    return pytest.mark.xdist_group(f"families: {name}")


@pytest.fixture(scope="module")
def on_cpu():
    return sweep.run(KNOWN + SAMPLE, COLUMNS)


@pytest.fixture(scope="module")
def on_gpu():
    """Filled by the first test, once `host_kernels` is on."""
    return {}


@pytest.fixture(scope="module")
def whole_sweep():
    return sweep.run(families.names(), COLUMNS)


@together("cpu")
@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("family", KNOWN)
def test_a_family_of_today_is_exact(family, column, on_cpu):
    assert on_cpu[family, column].outcome == expected(family, column), str(on_cpu[family, column])


@together("cpu")
@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("family", SAMPLE)
def test_a_sampled_family_is_exact_or_refused(family, column, on_cpu):
    cell = on_cpu[family, column]
    if cell.outcome == "unbuilt":
        pytest.skip(cell.detail)
    assert cell.outcome in ("exact", "refused", "dense"), str(cell)


@pytest.mark.gpu
@together("gpu")
@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("family", KNOWN)
def test_a_family_of_today_is_exact_on_a_gpu(family, column, on_gpu, host_kernels):
    if not on_gpu:
        on_gpu.update(sweep.run(KNOWN, COLUMNS, "cuda:0"))
    assert on_gpu[family, column].outcome == expected(family, column), str(on_gpu[family, column])


@pytest.mark.slow
@pytest.mark.parametrize("column", sweep.COMPILED)
def test_the_families_of_today_are_exact_when_compiled(column):
    cells = sweep.run(KNOWN, [column])
    assert [str(cell) for key, cell in cells.items() if cell.outcome != expected(*key)] == []


@pytest.mark.slow
@together("all")
@pytest.mark.parametrize("column", COLUMNS)
def test_no_family_is_wrong_or_crashes(column, whole_sweep):
    cells = [whole_sweep[family, column] for family in families.names()]
    assert [str(cell) for cell in cells if cell.outcome in sweep.FAILURES] == []


@pytest.mark.slow
@together("all")
@pytest.mark.parametrize("column", COLUMNS)
def test_85_percent_of_the_families_that_build_are_exact(column, whole_sweep):
    outcomes = [whole_sweep[family, column].outcome for family in families.names()]
    built = len(outcomes) - outcomes.count("unbuilt")
    assert built >= 0.9 * len(outcomes)
    assert outcomes.count("exact") >= 0.85 * (built - outcomes.count("dense"))


@pytest.mark.slow
@together("all")
def test_the_manuals_table_is_current(whole_sweep):
    page = sweep.PAGE.read_text(encoding="utf-8")
    if "families of transformers " in page and f"transformers {transformers.__version__}." not in page:
        pytest.skip("the table is of another version of transformers")
    assert page.endswith(sweep.table(whole_sweep)), "run tests/support/sweep.py --write"


@pytest.mark.parametrize("name", ["loss", "model.layers.0.input_layernorm.weight"])
@pytest.mark.parametrize("factor", [1.0001, torch.nan])
def test_the_sweep_finds_one_value_that_is_slightly_off(name, factor, tmp_path):
    saved = sweep.Saved("llama", tmp_path, "cpu")
    assert saved.why_unbuilt() is None
    assert list(sweep.fp32_misses(saved, saved.exact | {name: saved.exact[name] * factor})) == [name]


@pytest.mark.skipif(families.OLDER, reason="Doge does not run in this transformers")
def test_a_table_within_a_block_has_its_gradient_proved():
    assert [cell.outcome for cell in sweep.run(["doge"], ["tp", "sp"]).values()] == ["exact"] * 2
