"""A model of a Metal kernel's cost on an Apple GPU, from the instructions that it executes."""
