import sys

from strata_kernels.cli import main

sys.exit(main())
