"""The benchmarks that need a card, each in a process of its own, so that a hang or a crash costs only that one.

python -m tests.on_card [TOPIC...]
"""

import subprocess
import sys
import time
from pathlib import Path

LIMIT_S = 300

failed = []
for topic in sys.argv[1:] or sorted(path.stem for path in Path(__file__).parent.glob("[!_]*.py")):
    print(f"\n# {topic}", flush=True)
    started = time.monotonic()
    status = subprocess.call(
        ["timeout", "--kill-after=5", str(LIMIT_S), sys.executable, "-um", f"{__package__}.{topic}"]
    )
    print(f"# {topic}: status {status} after {time.monotonic() - started:.0f} s", flush=True)
    failed += [topic] * bool(status)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
