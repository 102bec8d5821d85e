# @package _global_
# RepMet's published recipe, sized for a CPU; experiment/full_size.yaml has the published sizes.
# It has no shipped heads.

defaults:
  - default
  - _self_

preset: paper

backbone:
  name: timm/resnet18.tv_in1k
  trainable: true
  blocks: [2, 3, 4]

network:
  map_channels: 64
  head_width: 1024
  sigma: 0.5
  training_proposals: 256
  hard_examples: 64

train:
  tokens: 450
  epochs: 6
  learning_rate: 0.01
  decay_points: [0.7, 0.9]
  background_weight: 1

learn:
  learning_rate: 0.0005

adapt:
  effort: 0.25
  learning_rate: 0.0001
  image_weight: 1
  instance_weight: 1
  regularisation: 0.01
  retreat: 0.3

predict:
  proposals: 300
  nms_iou: 0.3
