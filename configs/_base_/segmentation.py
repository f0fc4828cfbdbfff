# The optimizer and runtime of both segmentation recipes (section 4.3), at Cityscapes' 80k iterations.
_base_ = ["mmseg::_base_/schedules/schedule_80k.py", "mmseg::_base_/default_runtime.py"]
custom_imports = dict(imports=["mlt_mm"])

optimizer = dict(_delete_=True, type="AdamW", lr=5e-5, betas=(0.9, 0.999), weight_decay=0.01)
optim_wrapper = dict(
    constructor="MLTOptimWrapperConstructor",
    optimizer=optimizer,
    paramwise_cfg=dict(norm_decay_mult=0.0, bias_decay_mult=0.0),
)
# Without `end`, the learning rate decays until train_cfg.max_iters.
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-6, by_epoch=False, end=1500),
    dict(type="PolyLR", power=0.9, eta_min=0.0, by_epoch=False, begin=1500),
]

default_hooks = dict(pretrained=dict(type="MLTPretrainedHook"))
