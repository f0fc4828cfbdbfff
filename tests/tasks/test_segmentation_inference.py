from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import ConfigDict
from mmengine.structures import PixelData
from mmseg.models import EncoderDecoder, SegDataPreProcessor, SegTTAModel
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.structures import SegDataSample
from torch import nn

from mlt_mm.tasks.segmentation import label_maps
from mlt_mm.tasks.segmentation.inference import predict_label_maps, predict_logits
from mlt_mm.tasks.segmentation.task import TASK
from mlt_mm.utils.lazy_tensor import get_lazy_source

pytestmark = [pytest.mark.every_stack, pytest.mark.filterwarnings("ignore::UserWarning")]

SIZES = st.tuples(st.integers(1, 70), st.integers(1, 70))
SLIDE = dict(mode="slide", crop_size=(24, 17), stride=(10, 17))


class PoolingHead(BaseDecodeHead):
    def forward(self, inputs):
        return self.conv_seg(F.avg_pool2d(inputs, 4, ceil_mode=True) if min(inputs.shape[2:]) > 3 else inputs)


class NegatingHead(PoolingHead):
    def predict(self, *args):
        return -super().predict(*args)


@pytest.fixture(autouse=True, scope="module")
def use_small_tiles():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(label_maps, "_CPU_TILE", (16, 2000))
        patch.setattr(label_maps, "_MIN_CPU_ELEMENTS", 0)
        yield


def build_segmentor(class_count=7, head_type=PoolingHead, test_cfg=None, size_divisor=1, **head_options):
    head = dict(type=head_type, in_channels=3, channels=3, num_classes=class_count, **head_options)
    model = EncoderDecoder(
        dict(type=nn.Identity),
        head,
        test_cfg=ConfigDict(test_cfg or dict(mode="whole")),
        data_preprocessor=SegDataPreProcessor(test_cfg=dict(size_divisor=size_divisor)),
    )
    return model.eval().requires_grad_(False)


def create_batch(input_size=(40, 52), image_size=(33, 61), direction=None):
    meta = dict(img_shape=input_size, ori_shape=image_size, flip=bool(direction), flip_direction=direction)
    samples = [SegDataSample(metainfo=dict(meta, img_path=f"{torch.rand(1)}")) for _ in range(2)]
    for sample in samples:
        sample.gt_sem_seg = PixelData(data=torch.randint(2, (1, *image_size)))
    return dict(inputs=list(20 * torch.randn(2, 3, *input_size)), data_samples=samples)


def run_adapted_and_stock(model, batch):
    adapted = deepcopy(model)
    TASK.adapt_model(adapted)
    adapted = deepcopy(adapted)  # as for EMA
    return adapted.test_step(deepcopy(batch)), model.test_step(deepcopy(batch))


def assert_samples_are_equal(samples, expected_samples):
    for sample, expected in zip(samples, expected_samples, strict=True):
        assert sample.metainfo == expected.metainfo
        for key in ("pred_sem_seg", "gt_sem_seg", "seg_logits"):
            torch.testing.assert_close(sample.get(key).data.clone(), expected.get(key).data, equal_nan=True)


@given(
    sizes=st.tuples(SIZES, SIZES),
    direction=st.sampled_from([None, "horizontal", "vertical"]),
    head_type=st.sampled_from([PoolingHead, NegatingHead]),
    test_cfg=st.sampled_from([None, SLIDE]),
    size_divisor=st.sampled_from([1, 16]),
    align_corners=st.booleans(),
)
def test_outputs_match_mmseg(sizes, direction, **options):
    torch.manual_seed(0)
    model, batch = build_segmentor(**options), create_batch(*sizes, direction)
    samples, expected = run_adapted_and_stock(model, batch)
    assert all(get_lazy_source(sample.to_dict()["seg_logits"]["data"]) for sample in samples)
    assert_samples_are_equal(samples, expected)
    assert torch.equal(
        predict_label_maps(model, deepcopy(batch))[1], expected[1].pred_sem_seg.data[0].short()
    )
    torch.testing.assert_close(predict_logits(model, batch)[1], expected[1].seg_logits.data)


def test_tie_selects_the_lowest_label():
    model = build_segmentor(320, test_cfg=SLIDE)  # whole SIMD vectors, so that mmseg's ties are exact
    for parameter in model.decode_head.conv_seg.parameters():
        parameter[288:] = parameter[256:288] = 10 * parameter[:32]
    samples, expected = run_adapted_and_stock(model, create_batch())
    assert 256 < samples[0].pred_sem_seg.data.max() < 288
    assert_samples_are_equal(samples, expected)


@pytest.mark.parametrize("bias", [torch.nan, -torch.inf, torch.inf])
def test_nonfinite_logits_match_mmseg(bias):
    model = build_segmentor()
    model.decode_head.conv_seg.bias[2] = bias
    assert_samples_are_equal(*run_adapted_and_stock(model, create_batch()))


@pytest.mark.parametrize("test_cfg", [None, SLIDE], ids=["whole", "slide"])
def test_bfloat16_matches_mmseg(test_cfg):
    with torch.autocast("cpu", torch.bfloat16):
        outputs = run_adapted_and_stock(build_segmentor(test_cfg=test_cfg), create_batch())
    assert_samples_are_equal(*outputs)


def test_binary_head_matches_mmseg():
    assert_samples_are_equal(*run_adapted_and_stock(build_segmentor(1, threshold=0.4), create_batch()))


@pytest.mark.parametrize("is_read", [False, True])
def test_tta_matches_mmseg(is_read):
    def scale_logits(self, data):
        samples = EncoderDecoder.test_step(self, data)
        samples[0].seg_logits.data[0] *= 2
        return samples

    model = SegTTAModel(build_segmentor(size_divisor=16))
    if is_read:
        model.module.test_step = scale_logits.__get__(model.module)
    views = [create_batch(), create_batch((20, 26), direction="horizontal"), create_batch((70, 90))]
    samples, expected = run_adapted_and_stock(model, {key: [view[key] for view in views] for key in views[0]})
    assert (get_lazy_source(samples[1].seg_logits.data) is None) == is_read
    assert_samples_are_equal(samples, expected)
