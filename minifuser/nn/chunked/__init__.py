"""Losses of a projection to many classes, which make its logits a chunk of tokens at a time."""
