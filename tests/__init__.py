"""The tests, in folders that mirror the source's. What they share is in `tests.support`."""
