import copy
import pickle

import numpy as np
import pytest
import torch
from mmengine.structures import InstanceData

from mlt_mm.utils.lazy_tensor import LazyTensor, get_lazy_source

pytestmark = pytest.mark.every_stack

READERS = {
    "method": lambda tensor: tensor.softmax(1),
    "operator": lambda tensor: 1 - tensor,
    "keyword": lambda tensor: torch.add(torch.ones(3), other=tensor),
    "list": lambda tensor: torch.cat([tensor, tensor]),
    "index": lambda tensor: tensor[1:, [0, 2]],
    "iteration": lambda tensor: torch.stack(list(tensor)),
    "data": lambda tensor: tensor.data,
    "cpu": lambda tensor: tensor.cpu(),
    "numpy": lambda tensor: torch.from_numpy(tensor.numpy()),
    "asarray": lambda tensor: torch.from_numpy(np.asarray(tensor)),
    "tolist": lambda tensor: torch.tensor(tensor.tolist()),
    "constructor": lambda tensor: torch.as_tensor(tensor, dtype=torch.float64),
    "pickle": lambda tensor: pickle.loads(pickle.dumps(tensor)),
    "deepcopy": lambda tensor: copy.deepcopy([tensor])[0],
    "instances": lambda tensor: InstanceData(masks=tensor)[torch.tensor([False, True])].masks,
}


def create_lazy_tensor():
    return LazyTensor(
        lambda end: torch.arange(end).view(2, 3), 6.0, (2, 3), torch.float32, torch.device("cpu")
    )


@pytest.mark.parametrize("name", READERS)
def test_readers_get_a_plain_tensor_with_the_values(name):
    result = READERS[name](create_lazy_tensor())
    assert type(result) is torch.Tensor
    assert torch.equal(result, READERS[name](torch.arange(6.0).view(2, 3)))


def test_metadata_computes_nothing():
    tensor = create_lazy_tensor()
    metadata = tensor.shape, tensor.size(1), len(tensor), tensor.ndim, tensor.dtype, tensor.device.type
    assert metadata == ((2, 3), 3, 2, 2, torch.float32, "cpu")
    assert get_lazy_source(tensor) == 6


def test_modifications_persist_and_invalidate_the_source():
    tensor = create_lazy_tensor()
    tensor[0] = 9
    tensor.unsqueeze_(0)
    assert get_lazy_source(tensor) is None
    assert tensor.shape == (1, 2, 3)
    assert tensor.tolist() == [[[9, 9, 9], [3, 4, 5]]]
