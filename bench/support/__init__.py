"""What the benchmarks share: the race, its floors, its peer, and the variants of attention."""
