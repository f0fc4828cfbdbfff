"""A segmentor's inference without full-size logits, for validation, test and prediction."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

from mmengine.structures import PixelData
from mmseg.models import EncoderDecoder, SegTTAModel
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor

from ...utils.lazy_tensor import LazyTensor, get_lazy_source
from .label_maps import compute_label_map, should_use_tiles
from .sliding_window import list_window_starts
from .window_logits import Axis, WindowLogits

_INFERENCE_METHODS = ("inference", "whole_inference", "slide_inference", "encode_decode", "_forward")


def defer_logit_resizing(model: Any) -> None:
    """Make `model`, or the segmentor that it wraps, compute `seg_logits` only if they are read."""
    for module in model.modules():
        if _has_standard_postprocessing(module):
            module.predict = partial(_predict_samples, module)
        elif _inherits_methods(module, SegTTAModel, "merge_preds"):
            module.merge_preds = partial(_merge_predictions, module)


def predict_label_maps(model: Any, batch: dict[str, Any]) -> list[Tensor]:
    """Return the (H, W) labels of `model.test_step(batch)`, as int16: int64 takes 192 MB at 24 megapixels."""
    if not _has_standard_postprocessing(model):
        return [sample.pred_sem_seg.data[0].short() for sample in model.test_step(batch)]
    return [
        compute_label_map([logits]) if should_use_tiles(logits) else logits.resize().argmax(0).short()
        for logits in _compute_window_logits(model, **model.data_preprocessor(batch, False))
    ]


def predict_logits(model: Any, batch: dict[str, Any]) -> list[Tensor]:
    """Return the (classes, H, W) `seg_logits` of `model.test_step(batch)`, without computing the labels."""
    if not _has_standard_postprocessing(model):
        return [sample.seg_logits.data for sample in model.test_step(batch)]
    return [
        logits.resize() for logits in _compute_window_logits(model, **model.data_preprocessor(batch, False))
    ]


def _inherits_methods(module: Any, base: type, *names: str) -> bool:
    return all(getattr(type(module), name, None) is getattr(base, name) for name in names)


def _has_standard_postprocessing(model: Any) -> bool:
    """A one-channel head is excluded: it has no argmax, and its logits are small."""
    names = "test_step", "forward", "predict", "postprocess_result"
    return _inherits_methods(model, EncoderDecoder, *names) and model.out_channels > 1


def _predict_samples(model: Any, inputs: Tensor, data_samples: list[Any] | None = None) -> list[Any]:
    """Replace EncoderDecoder.predict."""
    if data_samples is None:
        return EncoderDecoder.predict(model, inputs, data_samples)
    for sample, logits in zip(data_samples, _compute_window_logits(model, inputs, data_samples), strict=True):
        if should_use_tiles(logits):
            resized: Tensor = LazyTensor(
                WindowLogits.resize, logits, logits.shape, logits.windows[0].dtype, inputs.device
            )
            labels = compute_label_map([logits]).long()
        else:
            resized = logits.resize()
            labels = resized.argmax(0)
        sample.seg_logits, sample.pred_sem_seg = PixelData(data=resized), PixelData(data=labels[None])
    return data_samples


def _merge_predictions(tta_model: Any, data_samples_list: Sequence[Sequence[Any]]) -> list[Any]:
    """Replace SegTTAModel.merge_preds, which returns the last view with the first one's ground truth."""
    sources = [[get_lazy_source(view.seg_logits.data) for view in views] for views in data_samples_list]
    if not all(map(all, sources)):
        return SegTTAModel.merge_preds(tta_model, data_samples_list)
    for views, view_logits in zip(data_samples_list, sources, strict=True):
        views[-1].pred_sem_seg = PixelData(data=compute_label_map(view_logits).long()[None])
        views[-1].set_metainfo({"img_path": views[0].img_path})
        if "gt_sem_seg" in views[0]:
            views[-1].gt_sem_seg = views[0].gt_sem_seg
    return [views[-1] for views in data_samples_list]


def _compute_window_logits(model: Any, inputs: Tensor, data_samples: Sequence[Any]) -> list[WindowLogits]:
    """Run the network, and return each image's logits: at the head's own stride, where that is known."""
    metas = [sample.metainfo for sample in data_samples]
    starts, mode = [[0], [0]], model.test_cfg.get("mode")
    if not (
        mode in ("whole", "slide")
        and _inherits_methods(model, EncoderDecoder, *_INFERENCE_METHODS)
        and _inherits_methods(model.decode_head, BaseDecodeHead, "predict", "predict_by_feat")
    ):
        windows = [model.inference(inputs, [dict(meta) for meta in metas])]
        size = windows[0].shape[2:]
    elif mode == "whole":
        windows, size = [model._forward(inputs)], metas[0].get("pad_shape", metas[0]["img_shape"])
    else:
        size = list(map(min, model.test_cfg.crop_size, inputs.shape[2:]))
        starts = list(map(list_window_starts, inputs.shape[2:], size, model.test_cfg.stride))
        windows = [
            model._forward(inputs[..., top : top + size[0], left : left + size[1]])
            for top, left in product(*starts)
        ]
    return [
        WindowLogits(
            [window[index] for window in windows], *_get_axes(meta, starts, size), model.align_corners
        )
        for index, meta in enumerate(metas)
    ]


def _get_axes(meta: dict[str, Any], starts: list[list[int]], window_size: Sequence[int]) -> tuple[Axis, Axis]:
    left, right, top, bottom = meta.get("img_padding_size", meta.get("padding_size", (0, 0, 0, 0)))
    direction = meta["flip_direction"] if meta.get("flip") else None
    height, width = meta["ori_shape"][:2]
    return (
        Axis(starts[0], window_size[0], (top, bottom), direction in ("vertical", "diagonal"), height),
        Axis(starts[1], window_size[1], (left, right), direction in ("horizontal", "diagonal"), width),
    )
