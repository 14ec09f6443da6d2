"""Seasonal-trend decomposition, as a composition of LOESS smooths."""
