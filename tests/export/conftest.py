import pytest

from ..helpers import get_last_checkpoint_path


@pytest.fixture
def link_checkpoint(trained, tmp_path):
    """A function that links the trained demo model of a dataset to model.pth, the name in the docs."""

    def link(name):
        (tmp_path / "model.pth").symlink_to(get_last_checkpoint_path(trained(name)))
        return "model.pth"

    return link
