# The classification template with MLT-tiny, whose last stage has other modules. See docs/backbone.md.
_base_ = "../../configs/custom/classification.py"
custom_imports = dict(imports=["mlt_mm", "gated_ffn"])

model = dict(
    backbone=dict(
        arch="tiny",
        attention=["shsa", "shsa", "shsa", "mhsa"],
        ffn=["cim", "cim", "cim", dict(type="GatedFFN", hidden_ratio=1)],
    )
)
