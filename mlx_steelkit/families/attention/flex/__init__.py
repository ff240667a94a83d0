"""Programmable attention: score and mask functions written in MLX, and block masks.

functions    traces a score_mod or a mask_mod, and evaluates it in MLX's own operations
block_mask   sorts the blocks of a mask into empty, partial and full
lists        turns those into what a kernel's tiles walk
source       prints the functions for a kernel
"""
