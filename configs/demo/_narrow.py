# The base of the demo configs: an MLT that trains in seconds on a CPU, and a short schedule.
widths = [32, 48, 64, 96]
narrow_mlt = dict(
    arch=dict(widths=widths, depths=(1, 1, 1, 1)),
    compression_ratios=(1, 1, 2, 2),
    pool_sizes=((1, 2, 4), (1, 2, 4), (1, 2), (1, 2)),
    drop_path_rate=0.0,
)
short_schedule = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=20),
    dict(type="CosineAnnealingLR", eta_min=0.0, by_epoch=False, begin=20),
]
segmentation_train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackSegInputs"),
]
segmentation_test_pipeline = [
    dict(type=name) for name in ("LoadImageFromFile", "LoadAnnotations", "PackSegInputs")
]
