"""One module for each family of operators. Its `cases()` yields the cases."""
