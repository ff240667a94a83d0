"""The lines that join a product's wiring, main loop and epilogue into a kernel."""
