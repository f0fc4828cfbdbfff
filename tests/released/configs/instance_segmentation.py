_base_ = ["../../../configs/custom/instance_segmentation.py", "./_tiny.py"]

model = dict(
    backbone=_base_.tiny_mlt,
    neck=_base_.tiny_fpn,
    rpn_head=dict(in_channels=8, feat_channels=8),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=8),
        bbox_head=dict(in_channels=8, fc_out_channels=8),
        mask_roi_extractor=dict(out_channels=8),
        mask_head=dict(in_channels=8, conv_out_channels=8, num_convs=1),
    ),
    train_cfg=dict(rpn_proposal=dict(nms_pre=20, max_per_img=20), rcnn=dict(sampler=dict(num=16))),
    test_cfg=dict(rpn=dict(nms_pre=20, max_per_img=20), rcnn=dict(max_per_img=5)),
)
train_dataloader = dict(batch_size=2, **_base_.loader)
val_dataloader = _base_.loader
test_dataloader = _base_.loader
train_cfg = dict(max_epochs=2)
default_hooks = _base_.hooks
log_processor = dict(window_size=1)
randomness = dict(seed=0)
