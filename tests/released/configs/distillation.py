_base_ = ["../../../configs/small/distill_mlt_128px.py", "./_tiny.py"]

model = dict(backbone=_base_.tiny_mlt)
param_scheduler = [dict(type="CosineAnnealingLR", eta_min=0.0, by_epoch=False)]
train_cfg = dict(max_iters=4)
default_hooks = dict(logger=dict(interval=1), checkpoint=dict(interval=2, max_keep_ckpts=2))
log_processor = dict(window_size=1)
