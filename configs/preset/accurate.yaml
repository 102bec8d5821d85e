# @package _global_
# The default preset on a frozen DINOv2 ViT-B/14, which costs about three times as much.

defaults:
  - default
  - _self_

preset: accurate

backbone:
  name: timm/vit_base_patch14_reg4_dinov2.lvd142m

learn:
  gentle_rate: 0.0002
