# @package _global_
# PASCAL VOC, 15 base and 5 novel classes: the second of the three standard splits.

defaults: [few_shot, _self_]

name: voc_split2
root: data/VOCdevkit/VOC2007
novel: [aeroplane, bottle, cow, horse, sofa]
rule: voc07
