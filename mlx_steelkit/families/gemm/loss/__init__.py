"""The cross-entropy of a product, and its gradients, a block of logits at a time."""
