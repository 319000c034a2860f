import sys

from luce_server.main import main

sys.exit(main())
