# @package _global_
# PASCAL VOC, 15 base and 5 novel classes: the first of the three standard splits.

defaults: [few_shot, _self_]

name: voc_split1
root: data/VOCdevkit/VOC2007
novel: [bird, bus, cow, motorbike, sofa]
rule: voc07
