_base_ = ["../../../configs/custom/semantic_segmentation.py", "./_tiny.py"]

model = dict(backbone=_base_.tiny_mlt, neck=_base_.tiny_fpn, decode_head=_base_.tiny_fpn_head)
train_dataloader = dict(batch_size=2, **_base_.loader)
val_dataloader = _base_.loader
test_dataloader = _base_.loader
train_cfg = dict(max_epochs=2)
default_hooks = _base_.hooks
log_processor = dict(window_size=1)
randomness = dict(seed=0)
