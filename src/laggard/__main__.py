import sys

from laggard.cli import main

sys.exit(main())
