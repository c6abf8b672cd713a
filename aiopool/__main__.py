"""``python -m aiopool``."""

import sys

if __name__ == "__main__":
    from aiopool.bench._cli import main

    sys.exit(main())
