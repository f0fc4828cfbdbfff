"""A CPU simulation of CUDA graphs, with the properties that make real ones error-prone.

A capture changes no tensor. A replay runs the recorded operators on the recorded memory, and none of the
model's Python code. It fills the tensors of other graphs in its pool with NaN: a real one may overwrite them.
"""

import torch
from torch.utils import deterministic
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def map_addresses_to_tensors(nested):
    return {x.untyped_storage().data_ptr(): x for x in tree_leaves(nested) if torch.is_tensor(x)}


class SimulatedGraph(TorchDispatchMode):
    def __init__(self, pool_tensors):
        super().__init__()
        self.calls, self.own_tensors, self.external_storages = [], {}, {}
        self.pool_tensors = pool_tensors

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded} & set(function.tags):
            assert "attention" in str(function), f"{function} would read a value or draw one during a capture"
        for address, x in map_addresses_to_tensors((args, kwargs)).items():
            if address not in self.own_tensors and address not in self.external_storages:
                self.external_storages[address] = x.untyped_storage(), x.untyped_storage().clone()
        result = function(*args, **(kwargs or {}))
        record = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
        created = map_addresses_to_tensors(record[2]).items()
        self.own_tensors |= {address: x for address, x in created if address not in self.external_storages}
        fills_memory = (
            torch.are_deterministic_algorithms_enabled() and deterministic.fill_uninitialized_memory
        )
        only_allocates = "empty" in str(function) and not fills_memory
        if not (function.is_view or torch.Tag.inplace_view in function.tags or only_allocates):
            self.calls.append((function, *record))
        return result

    def replay(self):
        self.fill_with_nan(self.pool_tensors.keys() - self.own_tensors.keys() - self.external_storages.keys())
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for function, args, kwargs, recorded in self.calls:
                args, kwargs = tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs))
                results = function(*args, **kwargs)
                for destination, result in zip(tree_leaves(recorded), tree_leaves(results), strict=True):
                    if torch.is_tensor(destination):
                        destination.data.copy_(result)
        self.fill_with_nan(self.pool_tensors.keys() & self.external_storages.keys())

    def fill_with_nan(self, addresses):
        for address in addresses:
            self.pool_tensors[address].untyped_storage().fill_(255)


class SimulatedPool:
    device_type = "cpu"

    def __init__(self, device):
        self.tensors = {}

    def capture(self, function):
        with SimulatedGraph(self.tensors) as graph:
            result = function()
        for storage, saved in graph.external_storages.values():
            storage.copy_(saved)
        self.tensors |= graph.own_tensors
        graph.fill_with_nan(graph.own_tensors)
        return graph, result

    create_unowned_alias = staticmethod(torch.Tensor.detach)
    get_stream = staticmethod(lambda: 0)
    has_spare_memory = staticmethod(lambda: True)
    release_cached_memory = staticmethod(lambda: None)
