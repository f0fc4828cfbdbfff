from pickle import UnpicklingError

import mmengine
import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmengine.utils import digit_version

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.6" or digit_version(mmengine.__version__)[:3] > (0, 10, 7),
    reason="this stack does not need the patch",
)


def test_torch_load_accepts_history_buffers():
    torch.save(
        {"loss": HistoryBuffer([1.0, 3.0], [1, 1]), "best": np.float32(0.5), "ids": np.arange(3)}, "c.pth"
    )
    loaded = torch.load("c.pth")
    assert (loaded["loss"].statistics("mean"), loaded["best"], loaded["ids"].tolist()) == (2, 0.5, [0, 1, 2])


@pytest.mark.parametrize(("owner", "name"), [(HistoryBuffer, "__init__"), (np.ndarray, "max")])
def test_torch_load_rejects_other_getattr_targets(owner, name):
    class Attribute:
        def __reduce__(self):
            return getattr, (owner, name)

    torch.save(Attribute(), "c.pth")
    with pytest.raises(UnpicklingError, match="Rejected a checkpoint"):
        torch.load("c.pth")
