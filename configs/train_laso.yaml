# python tools/train_laso.py data=VOC2007 out=laso.safetensors
defaults: [classifiers, _self_]

out: ???
