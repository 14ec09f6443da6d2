"""`fit_loess` and its result."""
