"""Matrix products: dense, quantized, gated, masked, gathered and segmented."""
