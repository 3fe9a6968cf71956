import sys

from orchestrator.runtime.subprocesses.process import serve

serve(int(sys.argv[1]))
