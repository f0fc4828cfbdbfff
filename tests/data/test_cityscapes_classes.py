"""torchvision's Cityscapes class table agrees with the official label ids and with mmseg."""

from mmseg.datasets import CityscapesDataset
from torchvision.datasets import Cityscapes

from mlt_mm.data.importers.benchmarks import build_train_id_table

EVALUATED_LABEL_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)


def test_train_id_table_matches_official_ids():
    train_ids = {label_id: train_id for train_id, label_id in enumerate(EVALUATED_LABEL_IDS)}
    table = build_train_id_table()
    assert table.dtype == "uint8"
    assert table.tolist() == [train_ids.get(label_id, 255) for label_id in range(34)]


def test_evaluated_class_names_match_mmseg():
    names = tuple(entry.name for entry in Cityscapes.classes if not entry.ignore_in_eval)
    assert names == tuple(CityscapesDataset.METAINFO["classes"])
