import sys

from bench.metal.command import main

sys.exit(main())
