import sys

from bench.counts.report import main

sys.exit(main())
