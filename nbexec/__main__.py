import sys

from nbexec.cli import main

sys.exit(main())
