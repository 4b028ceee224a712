"""Replace this with your own program. It hashes on the CPU, so that the pack works on any machine."""

import hashlib
import os
import time

count = int(os.environ.get("COUNT", "50000"))  # --set COUNT=1000000

for _ in range(7):
    started = time.perf_counter()
    for nonce in range(count):
        hashlib.sha256(nonce.to_bytes(8, "little")).digest()
    print(f"{count / (time.perf_counter() - started) / 1e6:.4f} Mhash/s")

right = hashlib.sha256(b"abc").hexdigest().startswith("ba7816bf8f01cfea")  # FIPS 180's first example
print("OVERALL:", "PASS" if right else "FAIL")
