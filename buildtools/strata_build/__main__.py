import sys

from strata_build.commands.main import main

sys.exit(main())
