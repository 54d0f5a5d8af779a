import sys

from respool._cli.main import main

sys.exit(main())
