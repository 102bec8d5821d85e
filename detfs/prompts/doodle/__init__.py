"""Doodle to Search (Dey et al. 2019), as heads on the frozen features of SigLIP 2."""
