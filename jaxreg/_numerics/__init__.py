"""Array arithmetic that knows nothing of regression."""
