"""What every kernel family is described in: chips, dtypes, operands and schedules."""
