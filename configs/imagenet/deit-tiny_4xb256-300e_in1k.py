_base_ = "mmpretrain::deit/deit-tiny_4xb256_in1k.py"
custom_imports = dict(imports=["mlt_mm"])

train_dataloader = dict(collate_fn=dict(type="default_collate"), pin_memory=True)
test_dataloader = dict(dataset=dict(pipeline=_base_.test_pipeline))  # adds `_scope_` to each transform
total_batch = dict(size=1024, gpus=4)
default_hooks = dict(checkpoint=dict(max_keep_ckpts=3))
