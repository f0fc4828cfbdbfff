"""The multiply-add counts in the paper's tables."""

import pytest

from mlt_mm.cli import tables
from mlt_mm.paper import complexity
from mlt_mm.paper.sizes import compute_model_size

from .documented import assert_documented


@pytest.mark.every_stack
def test_table_2_formulas_match_counted_modules():
    values, counts = complexity.evaluate_formulas(), complexity.count_attention_multiply_adds()
    differences = {name: counts[name].total - values[name] for name in values}
    assert differences == {"MHSA": 0, "W-MHSA": 0, "SHSA": 9 * 85 * 128}


@pytest.mark.every_stack
def test_model_size_of_deit_matches_paper():
    count = compute_model_size("deit-tiny_4xb256-300e_in1k", (224, 224)).as_published
    assert count.attention == 12 * 2 * 197**2 * 192
    assert round(count.total / 1e9, 1) == 1.3


@pytest.mark.every_stack
@pytest.mark.parametrize(
    ("config", "input_size"),
    [
        ("mask-rcnn_r18_fpn_8xb1-ms-1x_coco", (800, 1280)),
        ("fpn_r50_4xb2-80k_cityscapes-512x1024", (512, 1024)),
    ],
)
def test_model_size_of_downstream_row_is_documented(config, input_size):
    size = compute_model_size(config, input_size)
    assert size.as_published.attention == 0
    assert_documented(f"| {size.parameter_count / 1e6:.2f} | {size.as_published.total / 1e9:.2f} |")


@pytest.mark.parametrize("name", ["2", "fig1", "fig4b", pytest.param("6a", marks=pytest.mark.slow)])
def test_tables_command_output_is_documented(name, capsys):
    tables.main(["--table", name])
    output = capsys.readouterr().out
    assert output.startswith("### ")
    assert_documented(output)
