import sys

import pytest

from mlt_mm.compat import multimodal

from ..helpers import ROOT, run_program


def write_empty_packages(directory, **versions):
    """Write empty packages: like recent transformers, they lack the names that mmpretrain needs."""
    for name, version in versions.items():
        (directory / f"{name}.py").touch()
        info = directory / f"{name}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


@pytest.mark.slow
@pytest.mark.parametrize("first_statement", ["pass", "import mmpretrain"])
def test_mmpretrain_imports_with_recent_transformers(tmp_path, first_statement):
    (site := tmp_path / "site").mkdir()
    write_empty_packages(site, transformers="5.17.0")
    # torch 2.1's compiler would look inside the empty package, so it is imported first.
    program = f"""import sys, torch._dynamo; sys.path[:0] = {[str(site), str(ROOT)]}
{first_statement}
import mlt_mm
print("mmpretrain" in sys.modules)
import mmpretrain.datasets, mmpretrain.models
print("mmpretrain.models.multimodal.blip" in sys.modules)
"""
    assert run_program(sys.executable, "-c", program).stdout.split() == [
        str(first_statement != "pass"),
        "False",
    ]


@pytest.mark.parametrize(
    ("mmpretrain", "transformers", "is_needed"),
    [
        ("1.2.0", "4.51.3", False),
        ("1.2.0", "4.52.1", True),
        ("1.2.0", "5.0.0.dev0", True),
        ("1.3.0", "5.0.0", False),
    ],
)
def test_install_patches_only_incompatible_versions(
    tmp_path, monkeypatch, mmpretrain, transformers, is_needed
):
    write_empty_packages(tmp_path, mmpretrain=mmpretrain, transformers=transformers)
    monkeypatch.syspath_prepend(tmp_path)
    before = list(sys.meta_path)
    monkeypatch.setattr(sys, "meta_path", list(before))
    multimodal.install()
    assert (sys.meta_path != before) == is_needed
