# The full-size Mask R-CNN, trained and tested on the same 8 COCO images at 320 pixels.
# An overfitting test of the box and mask heads. Its AP does not measure generalization.
_base_ = "../coco/mask-rcnn_mlt_fpn_8xb1-ms-1x_coco.py"

allow_duplicate_images = True

model = dict(
    backbone=dict(drop_path_rate=0.0),
    rpn_head=dict(anchor_generator=dict(scales=[4])),
    roi_head=dict(bbox_roi_extractor=dict(finest_scale=28), mask_roi_extractor=dict(finest_scale=28)),
    train_cfg=dict(rpn_proposal=dict(nms_pre=500, max_per_img=300), rcnn=dict(sampler=dict(num=96))),
    test_cfg=dict(rpn=dict(nms_pre=500, max_per_img=300)),
)

_resize = dict(type="Resize", scale=(320, 320), keep_ratio=True)
_labels = dict(type="LoadAnnotations", with_bbox=True, with_mask=True)
_meta_keys = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "instances")
train_pipeline = [dict(type="LoadImageFromFile"), _labels, _resize, dict(type="PackDetInputs")]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    _resize,
    _labels,
    dict(type="PackDetInputs", meta_keys=_meta_keys),
]
test_pipeline = [dict(step, _scope_="mmdet") for step in test_pipeline]  # builds under any default scope
_images = dict(
    ann_file="annotations/instances_train2017.json",
    data_prefix=dict(img="train2017/"),
    filter_cfg=dict(filter_empty_gt=True, min_size=32),
    test_mode=False,  # so that the filter picks the same images for training and testing
    indices=8,
)
train_dataloader = dict(
    batch_size=2,
    num_workers=0,
    persistent_workers=False,
    batch_sampler=None,
    dataset=dict(pipeline=train_pipeline, **_images),
)
val_dataloader = dict(
    num_workers=0, persistent_workers=False, dataset=dict(pipeline=test_pipeline, **_images)
)
test_dataloader = val_dataloader
# With `ann_file`, the objects of every other image in it would count as false negatives.
val_evaluator = dict(ann_file=None)
test_evaluator = val_evaluator

optim_wrapper = dict(optimizer=dict(lr=4e-4), clip_grad=dict(max_norm=5.0))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=30),
    dict(type="CosineAnnealingLR", eta_min=0.0, begin=50),
]
train_cfg = dict(max_epochs=100, val_interval=50)
total_batch = dict(size=2, gpus=1)
auto_scale_lr = dict(base_batch_size=2)
randomness = dict(seed=0)
default_hooks = dict(checkpoint=dict(interval=50, max_keep_ckpts=1))
