"""What the tests share: targets, references, cases and pretended machines."""
