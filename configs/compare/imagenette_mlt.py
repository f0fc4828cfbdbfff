# 300 steps on Imagenette at 64×64, from random weights.
# The other configs for this dataset change the backbone and the learning rate.
_base_ = "../small/mlt_imagenette-64px.py"

train_dataloader = dict(batch_size=16, sampler=dict(type="InfiniteSampler"))
total_batch = dict(size=16)
auto_scale_lr = dict(base_batch_size=16)

optim_wrapper = dict(optimizer=dict(lr=3e-4))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=30),
    dict(type="CosineAnnealingLR", eta_min=0.0, by_epoch=False, begin=30),
]
train_cfg = dict(_delete_=True, by_epoch=False, max_iters=300, val_interval=300)
log_processor = dict(by_epoch=False)
default_hooks = dict(logger=dict(log_metric_by_epoch=False), checkpoint=dict(by_epoch=False, interval=300))
