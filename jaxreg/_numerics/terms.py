"""The terms of a polynomial in several variables, in the order in which they are kept."""

from functools import cache
from itertools import combinations_with_replacement

Exponents = tuple[tuple[int, ...], ...]


@cache
def exponents(variables: int, degree: int) -> Exponents:
    """Each term's powers: the constant, then by rising degree, earlier variables first."""
    return tuple(
        tuple(factors.count(variable) for variable in range(variables))
        for total in range(degree + 1)
        for factors in combinations_with_replacement(range(variables), total)
    )
