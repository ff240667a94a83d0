"""Metal source to a shared library. `build` has the order of the steps."""
