from itertools import islice

from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import DefaultSampler, InfiniteSampler
from torch.utils.data import BatchSampler

from mlt_mm.engine.sampling import ResumableBatchSampler


@given(
    st.sampled_from([DefaultSampler, InfiniteSampler]),
    st.integers(1, 30),
    st.integers(1, 8),
    st.integers(0, 50),
)
def test_sampler_yields_same_batches_from_any_start_step(sampler, size, batch_size, start):
    def iterate_batches(first):
        inner = BatchSampler(sampler(range(size), seed=7), batch_size, drop_last=False)
        return iter(ResumableBatchSampler(inner, 7, first, None))

    expected = list(islice(iterate_batches(0), start + 40))
    assert list(islice(iterate_batches(start), 40)) == expected[start:]
    assert len({batch.key for batch in expected}) == len(expected)
    assert sorted([index for batch in expected for index in batch.indices][:size]) == list(range(size))


def test_sampler_reshuffles_each_epoch():
    inner = BatchSampler(DefaultSampler(range(20), seed=7), 20, drop_last=False)
    first, second = islice(ResumableBatchSampler(inner, 7, 0, None), 2)
    assert first.indices != second.indices
