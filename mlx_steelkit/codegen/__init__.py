"""Kernel source: headers and their includes, drafts, expressions and listings."""
