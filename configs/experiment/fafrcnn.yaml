# @package _global_
# FAFRCNN as published (split pooling, instance level and feature regularization), without any of
# detfs's additions. adapt.target_weight=1 gives the "ft" variant, and adapt.labels=false the
# unsupervised one.

adapt:
  epochs: 2
  effort: 1
  restorer: false
  render: false
  pseudo_labels: false
  retreat: 0
  image_weight: 0.1
  instance_weight: 0.1
  regularisation: 1
  target_weight: 0
