"""The cost, and the ways to its minimum."""
