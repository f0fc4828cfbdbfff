# The object_detection template, trained and tested on the same 8 COCO images at 320 pixels.
# An overfitting test of its model and optimizer. Its AP does not measure generalization.
_base_ = "../custom/object_detection.py"

data_template = None  # a template refuses to score its training images
allow_duplicate_images = True

model = dict(backbone=dict(drop_path_rate=0.0), bbox_head=dict(num_classes=80))

_resize = dict(type="Resize", scale=(320, 320), keep_ratio=True)
_labels = dict(type="LoadAnnotations", with_bbox=True)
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
    _delete_=True,
    type="CocoDataset",
    data_root="data/coco",
    ann_file="annotations/instances_train2017.json",
    data_prefix=dict(img="train2017/"),
    filter_cfg=dict(filter_empty_gt=True, min_size=32),
    indices=8,
)
_loader = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(batch_size=2, dataset=dict(pipeline=train_pipeline, **_images), **_loader)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline, **_images), **_loader)
test_dataloader = val_dataloader
# With `ann_file`, the objects of every other image in it would count as false negatives.
val_evaluator = dict(ann_file=None, ann_source=None, part=None, classwise=False)
test_evaluator = val_evaluator

param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=30),
    dict(type="CosineAnnealingLR", eta_min=0.0, begin=40),
]
train_cfg = dict(max_epochs=80, val_interval=20)
total_batch = dict(size=2, gpus=1)
auto_scale_lr = dict(base_batch_size=2)
randomness = dict(seed=0)
default_hooks = dict(checkpoint=dict(interval=40))
