"""Each layer's choice of a tile for an attention problem."""
