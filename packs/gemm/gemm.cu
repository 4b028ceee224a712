// C = A B for square row-major matrices, on plain multiply-adds. A block of 256 threads makes a 128 x 128 tile,
// 8 x 8 entries a thread. Rows lie `pitch` apart, a multiple of the tile, and are padded with zeros.
// FORMAT is how entries are stored; the 16-bit formats are summed in f32.

#define F64 0
#define F32 1
#define F16 2
#define BF16 3

#if FORMAT == F64
typedef f64 Stored;
typedef f64 Real;
#elif FORMAT == F32
typedef f32 Stored;
typedef f32 Real;
#else
typedef u16 Stored;
typedef f32 Real;
#endif

DEVICE Real widen(Stored x) {
#if FORMAT == BF16
    return bits_f32((u32)x << 16);
#elif FORMAT == F16 && IS_CUDA
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
    return wide;
#elif FORMAT == F16 && IS_HIP
    return __builtin_bit_cast(_Float16, x);
#elif FORMAT == F16
    return vload_half(0, (const __private half *)&x);
#else
    return x;
#endif
}

// To the nearest, ties to even.
DEVICE Stored narrow(Real x) {
#if FORMAT == BF16
    return (f32_bits(x) + 0x7FFF + (f32_bits(x) >> 16 & 1)) >> 16;
#elif FORMAT == F16
    Stored bits;
#if IS_CUDA
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#elif IS_HIP
    bits = __builtin_bit_cast(Stored, (_Float16)x);
#else
    vstore_half_rte(x, 0, (__private half *)&bits);
#endif
    return bits;
#else
    return x;
#endif
}

#define TILE 128
#define DEPTH 8
#define WIDE (16 / sizeof(Real))  // entries in one access to shared memory
#define GROUPS (8 / WIDE)

typedef struct __attribute__((aligned(4 * sizeof(Stored)))) { Stored at[4]; } Loaded;
typedef struct __attribute__((aligned(WIDE * sizeof(Stored)))) { Stored at[WIDE]; } Result;
typedef struct __attribute__((aligned(16))) { Real at[WIDE]; } Group;

#define ENTRY(groups, i) (groups)[(i) / WIDE].at[(i) % WIDE]

KERNEL_OF(256, FORMAT == F64 ? 1 : 2)
gemm(GLOBAL Stored *RESTRICT c, const GLOBAL Stored *RESTRICT a, const GLOBAL Stored *RESTRICT b, u32 order,
     u32 pitch, u32 early) {
    // Two stages: one is multiplied while the other is filled. A is transposed, and padded against bank conflicts.
    SHARED Group as[2][DEPTH][TILE / WIDE + 1], bs[2][DEPTH][TILE / WIDE];
    // The last column and row of tiles may be mostly padding: `early` of them go first, the rest last.
    const u32 tile = (block_id() + grid_blocks() - early) % grid_blocks();
    const u32 me = thread_id(), inner = pitch / TILE - 1, edge = tile - inner * inner;
    const u32 top = TILE * (tile < inner * inner ? tile / inner : min(edge, inner));
    const u32 left = TILE * (tile < inner * inner ? tile % inner : edge < inner ? inner : edge - inner);
    // A warp of 4 x 8 threads covers 32 x 64 entries, with its threads' groups interleaved.
    const u32 down = me / 32 % 4 * 4 * GROUPS + me % 32 / 8, across = me / 128 * 8 * GROUPS + me % 8;
    const bool padding = top + down * WIDE >= order || left + across * WIDE >= order;
    const GLOBAL Loaded *a_next = (const GLOBAL Loaded *)(a + (top + me / 2) * pitch) + me % 2;
    const GLOBAL Loaded *b_next = (const GLOBAL Loaded *)(b + me / 32 * pitch + left) + me % 32;

    Real sums[8][8];
#pragma unroll
    for (u32 i = 0; i < 64; i++) sums[i / 8][i % 8] = 0;

    Loaded a_part = *a_next, b_part = *b_next;
    for (u32 done = 0; done < order; done += DEPTH) {
        const u32 stage = done / DEPTH % 2;
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            ENTRY(as[stage][me % 2 * 4 + i], me / 2) = widen(a_part.at[i]);
            ENTRY(bs[stage][me / 32] + me % 32 * (4 / WIDE), i) = widen(b_part.at[i]);
        }
        sync_block();
        if (done + DEPTH < order) {
            a_part = *(a_next += DEPTH / 4);
            b_part = *(b_next += DEPTH / 4 * pitch);
        }
#pragma unroll
        for (u32 k = 0; k < DEPTH && !padding; k++) {
            Group x[GROUPS], y[GROUPS];
#pragma unroll
            for (u32 group = 0; group < GROUPS; group++) {
                x[group] = as[stage][k][down + 4 * group];
                y[group] = bs[stage][k][across + 8 * group];
            }
#pragma unroll
            for (u32 i = 0; i < 64; i++) sums[i / 8][i % 8] += ENTRY(x, i / 8) * ENTRY(y, i % 8);
        }
    }

#pragma unroll
    for (u32 part = 0; part < 8 * GROUPS; part++) {
        const u32 i = part / GROUPS, group = part % GROUPS, row = top + (down + i / WIDE * 4) * WIDE + i % WIDE;
        Result entries;
#pragma unroll
        for (u32 j = 0; j < WIDE; j++) entries.at[j] = narrow(sums[i][group * WIDE + j]);
        ((GLOBAL Result *)(c + row * pitch + left))[across + 8 * group] = entries;
    }
}

// Not timed. One block a row.
KERNEL_OF(256, 1) fill(GLOBAL Stored *out, u32 order, u32 pitch, u32 series) {
    const u32 row = block_id();
    for (u32 column = thread_id(); column < pitch; column += 256) {
        const i64 value = row < order && column < order ? noise((u64)row * order + column, series, BITS) : 0;
        out[row * pitch + column] = narrow((Real)value / (Real)((u64)1 << (BITS - 1)));
    }
}

// Not timed. An entry that is still poison, or is beyond what inputs within 1 can give, was never computed.
KERNEL_OF(256, 1) count_missing(GLOBAL u32 *missing, const GLOBAL Stored *c, u32 order, u32 pitch) {
    for (u32 column = thread_id(); column < order; column += 256)
        if (!(fabs(widen(c[block_id() * pitch + column])) <= 2 * order)) atomic_add32(missing, 1u);
}
