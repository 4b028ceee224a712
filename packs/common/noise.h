// Seeded inputs that the host can work out at any index: see `noise` in arrays.py.

// A signed integer of `bits` bits from SplitMix64. `series` is 0 or 1.
DEVICE i64 noise(u64 index, u32 series, u32 bits) {
    u64 z = (2 * index + series + 1) * 0x9E3779B97F4A7C15UL;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9UL;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBUL;
    return (i64)(z ^ (z >> 31)) >> (64 - bits);
}
