"""A wheel's files and required dependencies. The other metadata is in pyproject.toml."""

import shutil
import site
from importlib.metadata import distributions
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

# No mm package here: mmcv, mmcv-lite and their forks install over one another.
DEPENDENCIES = [
    "torch>=2.1",
    "torchvision>=0.16",
    "safetensors",
    "huggingface_hub",
    "hotcoco>=1.3,<2",
    "kornia-rs>=0.2",
    "simplejpeg>=1.9",
    "tabulate",
    "jinja2",
]


def get_numpy_requirements() -> list[str]:
    """torch 2.1 and 2.2 cannot use numpy 2 and do not declare it, so pip would upgrade numpy under them."""
    # pip's build isolation removes these directories from sys.path.
    path = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        path.insert(0, site.getusersitepackages())
    torch = next(iter(distributions(name="torch", path=path)), None)
    return ["numpy<2"] if torch and torch.version.startswith(("2.1.", "2.2.")) else []


class BuildWithConfigs(build_py):
    def run(self) -> None:
        super().run()
        target = Path(self.build_lib, "mlt_mm", ".mim")
        shutil.rmtree(target, ignore_errors=True)  # an earlier build's
        shutil.copytree("configs", target / "configs", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy("model-index.yml", target)


setup(
    install_requires=[*DEPENDENCIES, *get_numpy_requirements()],
    packages=[*find_packages(include=["mlt_mm*"]), "mlt_mm_tools"],
    package_dir={"mlt_mm_tools": "tools"},
    package_data={
        "mlt_mm.paper": ["*.yml"],
        "mlt_mm.report": ["*.jinja"],
        "mlt_mm_tools": ["*.sh", "*.bash"],
    },
    cmdclass={"build_py": BuildWithConfigs},
)
