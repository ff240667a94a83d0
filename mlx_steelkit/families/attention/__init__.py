"""Attention: its problem, plans, source, launches and ops."""
