# A one-stage box detector (ATSS) for COCO JSON, YOLO or Pascal VOC annotations. See docs/custom-data.md.
_base_ = "./instance_segmentation.py"  # for the datasets, the backbone and the schedule

data_template = dict(name="object_detection")

_channels = 128  # with mmdet's 256, the head costs more than the backbone
model = dict(
    _delete_=True,
    type="ATSS",
    data_preprocessor=dict(_base_.model.data_preprocessor, pad_mask=False),
    backbone=_base_.model.backbone,
    neck=dict(_base_.model.neck, out_channels=_channels, start_level=1, add_extra_convs="on_output"),
    bbox_head=dict(
        type="ATSSHead",
        num_classes="auto:num_classes",
        in_channels=_channels,
        feat_channels=_channels,
        anchor_generator=dict(type="AnchorGenerator", ratios=[1.0], scales=[8], strides=[8, 16, 32, 64, 128]),
        bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[0.1, 0.1, 0.2, 0.2]),
        loss_cls=dict(type="FocalLoss", use_sigmoid=True),
        loss_bbox=dict(type="GIoULoss", loss_weight=2.0),
    ),
    train_cfg=dict(assigner=dict(type="ATSSAssigner", topk=9), allowed_border=-1, pos_weight=-1),
    test_cfg=dict(
        nms_pre=1000,
        min_bbox_size=0,
        score_thr=0.05,
        nms=dict(type="nms", iou_threshold=0.6),
        max_per_img=100,
    ),
)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="RandomResize", scale="auto:scale", ratio_range=(0.7, 1.0), keep_ratio=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="mlt_mm.data.detection.PackDetInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale="auto:scale", keep_ratio=True),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="PackDetInputs", meta_keys=("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")),
]
test_pipeline = [dict(step, _scope_="mmdet") for step in test_pipeline]  # builds under any default scope
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
val_evaluator = dict(metric="bbox")
test_evaluator = val_evaluator

optim_wrapper = dict(optimizer=dict(lr=4e-4))
default_hooks = dict(checkpoint=dict(save_best="coco/bbox_mAP"))
