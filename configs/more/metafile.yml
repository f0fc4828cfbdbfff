# No weights or metrics: these are not in the paper, and have not been trained.
Collections:
  - Name: MLT with other heads
    README: configs/more/README.md
    Metadata:
      Batch Size: 16

Models:
  - Name: retinanet_mlt_fpn_8xb2-1x_coco
    In Collection: MLT with other heads
    Config: configs/more/retinanet_mlt_fpn_8xb2-1x_coco.py
    Metadata:
      Parameters: 24605876
    Weights: null
    Results:
      - Task: Object Detection
        Dataset: COCO
        Metrics: null
  - Name: cascade-mask-rcnn_mlt_fpn_8xb2-1x_coco
    In Collection: MLT with other heads
    Config: configs/more/cascade-mask-rcnn_mlt_fpn_8xb2-1x_coco.py
    Metadata:
      Parameters: 66288318
    Weights: null
    Results:
      - Task: Object Detection
        Dataset: COCO
        Metrics: null
      - Task: Instance Segmentation
        Dataset: COCO
        Metrics: null
  - Name: dino-4scale_mlt_8xb2-12e_coco
    In Collection: MLT with other heads
    Config: configs/more/dino-4scale_mlt_8xb2-12e_coco.py
    Metadata:
      Parameters: 34339596
    Weights: null
    Results:
      - Task: Object Detection
        Dataset: COCO
        Metrics: null
  - Name: segformer_mlt_8xb2-160k_ade20k-512x512
    In Collection: MLT with other heads
    Config: configs/more/segformer_mlt_8xb2-160k_ade20k-512x512.py
    Metadata:
      Parameters: 13758038
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: ADE20K
        Metrics: null
  - Name: mask2former_mlt_8xb2-160k_ade20k-512x512
    In Collection: MLT with other heads
    Config: configs/more/mask2former_mlt_8xb2-160k_ade20k-512x512.py
    Metadata:
      Parameters: 33005079
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: ADE20K
        Metrics: null
