import sys

from respool._cli import main

sys.exit(main())
