"""The frozen backbones, the trainable convolutional network, and their weights."""
