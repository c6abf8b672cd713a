"""``python -m aiopool``."""

import sys

if __name__ == "__main__":
    from .bench._cli import main

    sys.exit(main())
