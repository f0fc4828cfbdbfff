# No weights or metrics: these recipes have not been trained at full scale.
Collections:
  - Name: MLT Mask R-CNN
    Paper:
      Title: Mixture lightweight transformer for scene understanding
      URL: https://doi.org/10.1016/j.compeleceng.2023.108698
    README: configs/coco/README.md
    Metadata:
      Training Data: COCO
      Epochs: 12
      Batch Size: 8
  - Name: MLT's baselines on COCO
    README: configs/coco/README.md
    Metadata:
      Training Data: COCO

Models:
  - Name: mask-rcnn_mlt_fpn_8xb1-ms-1x_coco
    In Collection: MLT Mask R-CNN
    Config: configs/coco/mask-rcnn_mlt_fpn_8xb1-ms-1x_coco.py
    Metadata:
      Parameters: 33360048
    Weights: null
    Results:
      - Task: Object Detection
        Dataset: COCO
        Metrics: null
      - Task: Instance Segmentation
        Dataset: COCO
        Metrics: null
  - Name: mask-rcnn_r18_fpn_8xb1-ms-1x_coco
    In Collection: MLT's baselines on COCO
    Config: configs/coco/mask-rcnn_r18_fpn_8xb1-ms-1x_coco.py
    Metadata:
      Parameters: 31327536
    Weights: null
    Results:
      - Task: Object Detection
        Dataset: COCO
        Metrics: null
      - Task: Instance Segmentation
        Dataset: COCO
        Metrics: null
  - Name: mask-rcnn_r50_fpn_8xb1-ms-1x_coco
    In Collection: MLT's baselines on COCO
    Config: configs/coco/mask-rcnn_r50_fpn_8xb1-ms-1x_coco.py
    Metadata:
      Parameters: 44396336
    Weights: null
    Results:
      - Task: Object Detection
        Dataset: COCO
        Metrics: null
      - Task: Instance Segmentation
        Dataset: COCO
        Metrics: null
  - Name: mask-rcnn_pvt-t_fpn_8xb1-ms-1x_coco
    In Collection: MLT's baselines on COCO
    Config: configs/coco/mask-rcnn_pvt-t_fpn_8xb1-ms-1x_coco.py
    Metadata:
      Parameters: 32881648
    Weights: null
    Results:
      - Task: Object Detection
        Dataset: COCO
        Metrics: null
      - Task: Instance Segmentation
        Dataset: COCO
        Metrics: null
  - Name: mask-rcnn_swin-t_fpn_8xb1-ms-1x_coco
    In Collection: MLT's baselines on COCO
    Config: configs/coco/mask-rcnn_swin-t_fpn_8xb1-ms-1x_coco.py
    Metadata:
      Parameters: 47794602
    Weights: null
    Results:
      - Task: Object Detection
        Dataset: COCO
        Metrics: null
      - Task: Instance Segmentation
        Dataset: COCO
        Metrics: null
