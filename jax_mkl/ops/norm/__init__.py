"""Batch, group, layer and RMS norm, and softmax."""
