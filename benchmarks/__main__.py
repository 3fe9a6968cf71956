import sys

from benchmarks.registry import main

sys.exit(main(sys.argv[1:]))
