# @package _global_
# PASCAL VOC, 15 base and 5 novel classes: the third of the three standard splits.

defaults: [few_shot, _self_]

name: voc_split3
root: data/VOCdevkit/VOC2007
novel: [boat, cat, motorbike, sheep, sofa]
rule: voc07
