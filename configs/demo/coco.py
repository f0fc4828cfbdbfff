_base_ = ["../coco/mask-rcnn_mlt_fpn_8xb1-ms-1x_coco.py", "./_narrow.py"]

classes = ("person", "car", "traffic light", "stop sign")
channels = 32
_extractor = dict(out_channels=channels, finest_scale=20)
model = dict(
    backbone=_base_.narrow_mlt,
    neck=dict(in_channels=_base_.widths, out_channels=channels),
    rpn_head=dict(in_channels=channels, feat_channels=channels, anchor_generator=dict(scales=[4])),
    roi_head=dict(
        bbox_roi_extractor=_extractor,
        bbox_head=dict(in_channels=channels, fc_out_channels=128, num_classes=len(classes)),
        mask_roi_extractor=_extractor,
        mask_head=dict(
            in_channels=channels, conv_out_channels=channels, num_convs=2, num_classes=len(classes)
        ),
    ),
    train_cfg=dict(
        rpn=dict(sampler=dict(num=64)),
        rpn_proposal=dict(nms_pre=100, max_per_img=100),
        rcnn=dict(sampler=dict(num=48)),
    ),
    test_cfg=dict(rpn=dict(nms_pre=100, max_per_img=100)),
)

_labels = dict(type="LoadAnnotations", with_bbox=True, with_mask=True)
train_pipeline = [
    dict(type="LoadImageFromFile"),
    _labels,
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(128, 96), keep_ratio=True),
    _labels,
    dict(type="PackDetInputs", meta_keys=("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")),
]
test_pipeline = [dict(step, _scope_="mmdet") for step in test_pipeline]
metainfo = dict(classes=classes, palette=[(255, 60, 200), (0, 255, 120), (255, 160, 0), (255, 255, 0)])
train_dataloader = dict(
    batch_size=4,
    num_workers=0,
    persistent_workers=False,
    dataset=dict(metainfo=metainfo, pipeline=train_pipeline),
)
val_dataloader = dict(
    num_workers=0, persistent_workers=False, dataset=dict(metainfo=metainfo, pipeline=test_pipeline)
)
test_dataloader = val_dataloader

optim_wrapper = dict(optimizer=dict(lr=2e-3), clip_grad=dict(max_norm=5.0))
param_scheduler = _base_.short_schedule
train_cfg = dict(max_epochs=5)
total_batch = dict(size=4, gpus=1)
auto_scale_lr = dict(base_batch_size=4)
default_hooks = dict(logger=dict(interval=40), checkpoint=dict(interval=5))
visualizer = dict(line_width=1, alpha=0.5)
randomness = dict(seed=0)
