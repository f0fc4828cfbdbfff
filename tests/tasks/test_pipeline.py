from mlt_mm.tasks.pipeline import add_flip_augmentation, remove_annotation_loaders

LOAD, PACK = dict(type="LoadImageFromFile"), dict(type="PackSegInputs")


def test_remove_annotation_loaders_handles_nested_alternatives():
    flip = dict(type="RandomFlip", prob=1.0)
    pipeline = [
        LOAD,
        dict(type="LoadPanopticAnnotations"),
        dict(type="TestTimeAug", transforms=[[flip], [dict(type="mmseg.LoadAnnotations")], [PACK]]),
    ]
    assert remove_annotation_loaders(pipeline) == [
        LOAD,
        dict(type="TestTimeAug", transforms=[[flip], [PACK]]),
    ]
    assert len(pipeline[2]["transforms"]) == 3


def test_add_flip_augmentation_packs_flip_metadata():
    load, augmentation = add_flip_augmentation([LOAD, dict(PACK, meta_keys=("img_path",))])
    flips, (pack,) = augmentation["transforms"]
    assert load == LOAD
    assert [flip["prob"] for flip in flips] == [0, 1]
    assert pack["meta_keys"] == ("img_path", "flip", "flip_direction")
