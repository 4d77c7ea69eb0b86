"""`python -m trtq`."""

import sys

from trtq.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
