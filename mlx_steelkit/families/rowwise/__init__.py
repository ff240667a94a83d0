"""The small kernels between a decoding step's products. They exist to save launches.

Only the fuser calls them, and its rules see to it that the operands fit.
"""
