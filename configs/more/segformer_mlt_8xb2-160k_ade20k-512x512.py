# Not in the paper, and never trained: its settings are a starting point. See docs/drop-in.md.
_base_ = "mmseg::segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py"
custom_imports = dict(imports=["mlt_mm"])

model = dict(
    backbone=dict(_delete_=True, type="MLT", drop_path_rate=0.1, norm_cfg=dict(type="SyncBN")),
    decode_head=dict(in_channels=[128, 256, 512, 1024]),
)

# mmseg's pipeline and metric, with faster subclasses. A pixel may differ by rounding.
train_pipeline = _base_.train_pipeline
for __step in train_pipeline:
    if __step.type in ("RandomCrop", "PhotoMetricDistortion", "PackSegInputs"):
        __step.type = f"mlt_mm.data.segmentation.{__step.type}"
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_evaluator = dict(type="mlt_mm.metrics.segmentation.IoUMetric")
test_evaluator = dict(type="mlt_mm.metrics.segmentation.IoUMetric")

optim_wrapper = dict(constructor="MLTOptimWrapperConstructor")  # keeps SegFormer's head lr_mult=10
total_batch = dict(size=16, gpus=8)  # the effective batch size, on any number of GPUs
auto_scale_lr = dict(enable=False, base_batch_size=16)

default_hooks = dict(pretrained=dict(type="MLTPretrainedHook"))
