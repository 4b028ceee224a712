import gzip
import io
import random

from gpubench.bench.bundle import compress


def test_any_parts_give_one_gzip_stream_whatever_the_threads(monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(compress, "BLOCK_BYTES", 1000)
    for count in (0, 1, 5, 200):
        parts = [rng.randbytes(rng.choice([0, 7, 500, 1000])) * rng.randint(1, 3) for _ in range(count)]
        outputs = set()
        for threads in (1, 4):
            monkeypatch.setattr(compress, "THREADS", threads)
            compress.write_gzip(file := io.BytesIO(), parts)
            outputs.add(file.getvalue())
        assert list(map(gzip.decompress, outputs)) == [b"".join(parts)]
