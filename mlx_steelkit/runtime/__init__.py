"""Launchers, the first-use check and the disk cache."""
