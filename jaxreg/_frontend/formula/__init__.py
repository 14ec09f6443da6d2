"""Design matrices from formulas. Import these modules lazily: they need formulaic and pandas."""
