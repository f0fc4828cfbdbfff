# The paper quotes 79.0 top-1. mmpretrain lists 79.55 for this recipe, and 76.55 for its classic one.
_base_ = "mmpretrain::resnet/resnet50_8xb256-rsb-a2-300e_in1k.py"
custom_imports = dict(imports=["mlt_mm"])

train_dataloader = dict(collate_fn=dict(type="default_collate"), pin_memory=True)
test_dataloader = dict(dataset=dict(pipeline=_base_.test_pipeline))  # adds `_scope_` to each transform
total_batch = dict(size=2048, gpus=8)
default_hooks = dict(checkpoint=dict(max_keep_ckpts=3))
