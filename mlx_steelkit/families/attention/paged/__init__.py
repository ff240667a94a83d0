"""Attention over a paged cache: what differs from a call whose keys lie in one array."""
