import sys

from strata_build.cli import main

sys.exit(main())
