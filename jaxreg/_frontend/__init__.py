"""Reads and checks input, chooses device and precision, runs programs in pieces, and warns."""
