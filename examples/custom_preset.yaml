# A preset file: --preset examples/custom_preset.yaml
defaults: [fast]

components:
  head:
    _target_: custom_head.ConvHead
    depth: 2
    dropout: 0.1
  loss:
    _target_: custom_loss.ContrastiveLoss

loss:
  custom_weight: 0.2
  margin_weight: 0.5
