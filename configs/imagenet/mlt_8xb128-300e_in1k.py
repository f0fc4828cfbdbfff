# Longer than the paper's recipe, with a higher learning rate and EMA weights. Not yet run at full scale.
# --teacher NAME enables distillation. See docs/checkpoints.md.
_base_ = "./mlt_8xb16-200e_in1k.py"

train_dataloader = dict(batch_size=128)
total_batch = dict(size=1024, gpus=8)
auto_scale_lr = dict(base_batch_size=1024)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
train_cfg = dict(max_epochs=300)

custom_hooks = [
    dict(
        type="EMAHook",
        # Averages over the last 1% of the steps so far, so that early validations and short runs are
        # meaningful too.
        ema_type="MomentumAnnealingEMA",
        momentum=1e-4,
        update_buffers=True,  # otherwise the EMA weights would use the latest BatchNorm statistics
        priority="ABOVE_NORMAL",
    )
]
