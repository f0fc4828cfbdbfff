# The schedule of all templates. tools/train.py replaces each "auto:" value that you have not set explicitly.
schedule = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end="auto:warmup_steps"),
    dict(type="CosineAnnealingLR", eta_min=0.0, by_epoch=False),
]
loop = dict(_delete_=True, type="EpochBasedTrainLoop", max_epochs="auto:epochs", val_interval="auto:interval")
saving = dict(by_epoch=True, interval="auto:interval", max_keep_ckpts=1)
