import sys

from orchestrator.workers.process import serve

serve(int(sys.argv[1]))
