import sys

from pflash_tools.main import main

sys.exit(main())
