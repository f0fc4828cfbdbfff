_base_ = "mmpretrain::resnet/resnet18_8xb32_in1k.py"
custom_imports = dict(imports=["mlt_mm"])

train_dataloader = dict(collate_fn=dict(type="default_collate"), pin_memory=True)
test_dataloader = dict(dataset=dict(pipeline=_base_.test_pipeline))  # adds `_scope_` to each transform
total_batch = dict(size=256, gpus=8)
default_hooks = dict(checkpoint=dict(max_keep_ckpts=3))
