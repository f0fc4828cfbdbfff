_base_ = ["../../../configs/cityscapes/fpn_mlt_4xb2-80k_cityscapes-512x1024.py", "./_tiny.py"]

model = dict(
    data_preprocessor=dict(size=(32, 64)),
    backbone=_base_.tiny_mlt,
    neck=_base_.tiny_fpn,
    decode_head=_base_.tiny_fpn_head,
)
train_pipeline = _base_.train_pipeline
train_pipeline[2].scale = (64, 48)
train_pipeline[3].crop_size = (32, 64)
test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = (64, 48)
train_dataloader = dict(batch_size=2, dataset=dict(pipeline=train_pipeline), **_base_.loader)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline), **_base_.loader)
test_dataloader = val_dataloader
param_scheduler = [dict(type="PolyLR", power=0.9, eta_min=0.0, by_epoch=False)]
train_cfg = dict(max_iters=4, val_interval=2)
default_hooks = dict(logger=dict(interval=1), checkpoint=dict(interval=2))
log_processor = dict(window_size=1)
randomness = dict(seed=0)
