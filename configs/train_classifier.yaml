# python tools/train_classifier.py data=base_classes/ method=egnn-transductive out=egnn.safetensors
defaults: [classifiers, _self_]

out: ???
