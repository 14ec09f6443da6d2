"""`python -m jaxreg`: check this machine's devices against the NumPy reference."""

import sys

from jaxreg._self_check import main

if __name__ == "__main__":
    sys.exit(main())
