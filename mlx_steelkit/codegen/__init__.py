"""From a Plan to kernel source."""
