"""``python -m cysinga``"""

import sys

from cysinga._cli import main

__all__: list[str] = []

if __name__ == "__main__":
    sys.exit(main())
