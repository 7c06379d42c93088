"""The infinite-width theory, in NumPy and SciPy with float64."""
