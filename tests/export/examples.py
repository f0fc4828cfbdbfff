"""Access to the code blocks of docs/deploy.md."""

import re

from ..helpers import ROOT


def read_deploy_section(heading):
    """Return the text of docs/deploy.md under the second-level `heading`, with its subsections."""
    _, section = (ROOT / "docs/deploy.md").read_text().split(f"\n## {heading}\n")
    return section.partition("\n## ")[0]


def list_code_blocks(heading, language):
    """Return the code blocks in `language` under `heading`."""
    return re.findall(rf"```{language}\n(.*?)```", read_deploy_section(heading), re.DOTALL)


def run_example(marker):
    """Execute the only Python block under "Export" that contains `marker`, and return its variables."""
    (code,) = (block for block in list_code_blocks("Export", "python") if marker in block)
    exec(code, variables := {})
    return variables
