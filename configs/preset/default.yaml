# @package _global_
# A frozen DINOv2 ViT-S/14 under small heads. docs/settings.md explains each key.

preset: default
seed: 0
precision: auto
log_dir: null

backbone:
  name: timm/vit_small_patch14_reg4_dinov2.lvd142m
  folder: ${oc.env:DETFS_BACKBONE,null}
  trainable: false
  blocks: []  # 4, 8 and 12 of this backbone

network:
  neck_width: 128
  map_channels: 64
  head_width: 256
  classifier: repmet
  modes: 5
  sigma: 1.0
  margin: 0.5
  deformable: false
  training_proposals: 2000
  hard_examples: 512

components:
  backbone: {_target_: null}
  head: {_target_: null}
  loss: {_target_: null}

loss:
  proposal_box_weight: 1
  proposal_score_weight: 1
  box_weight: 1
  quality_weight: 1
  class_weight: 1
  margin_weight: 1
  custom_weight: 1

cache:
  folder: ${oc.env:DETFS_CACHE,null}
  gigabytes: 10

train:
  tokens: 768
  epochs: 5
  batch_size: 4
  learning_rate: 0.002
  background_weight: 0.5
  workers: null
  checkpoint_seconds: 60
  decay_points: []

learn:
  tokens: null
  zoom: null
  detail: 1
  effort: 1
  learning_rate: 0.002
  class_maps: true
  gentle_rate: 0
  memory: 8

adapt:
  effort: 1
  learning_rate: 0.001
  restorer: true
  render: true
  labels: true
  target_weight: 0.5
  image_weight: 0
  instance_weight: 0
  regularisation: 0.1
  retreat: 0.5
  pseudo_labels: true
  epochs: null
  adapter_steps: 0
  adapter_rank: 32
  adapter_detection_weight: 0
  consistency_weight: 10

predict:
  threshold: null
  tolerance: 0.25
  proposals: 100
  nms_iou: 0.5
  check_images: true
  anomalies: true

classify:
  encoder: frozen
  side: 224
  tolerance: 0.25
  ways: 5
  shots: [1, 5]
  queries: 10
  episodes: 4
  steps: 400
  learning_rate: 0.002
  method_rate: 0.01
  symbols: false
  labeled_fraction: 1
  halving_steps: null
