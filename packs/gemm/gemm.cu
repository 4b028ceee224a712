// C = A B for square row-major matrices of REAL, on plain multiply-adds. A block of 256 threads makes a 128 x 128
// tile, 8 x 8 entries a thread. Rows lie `pitch` apart, a multiple of the tile, and are padded with zeros.

typedef REAL Real;

#define TILE 128
#define DEPTH 8
#define WIDE (16 / sizeof(Real))  // entries in one access to shared memory
#define GROUPS (8 / WIDE)

typedef struct __attribute__((aligned(4 * sizeof(Real)))) { Real at[4]; } Loaded;
typedef struct __attribute__((aligned(16))) { Real at[WIDE]; } Group;

#define ENTRY(groups, i) (groups)[(i) / WIDE].at[(i) % WIDE]

KERNEL_OF(256, RESIDENT)
gemm(GLOBAL Real *RESTRICT c, const GLOBAL Real *RESTRICT a, const GLOBAL Real *RESTRICT b, u32 order,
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
            ENTRY(as[stage][me % 2 * 4 + i], me / 2) = a_part.at[i];
            bs[stage][me / 32][me % 32 * (4 / WIDE) + i / WIDE].at[i % WIDE] = b_part.at[i];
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
        Group entries;
#pragma unroll
        for (u32 j = 0; j < WIDE; j++) entries.at[j] = sums[i][group * WIDE + j];
        ((GLOBAL Group *)(c + row * pitch + left))[across + 8 * group] = entries;
    }
}
