// C = A B on `mma.sync`, for every card from sm_80 on. The matrices are laid out as in gemm.cu.
// A block makes ROWS x COLUMNS entries, and each of its warps 64 rows of one LINE. Slices of A and B, one LINE deep,
// come through a ring of STAGES in shared memory, while the registers hold this step's operands and the next's.

#define DEPTH (LINE / BYTES)
#define STEPS (DEPTH / STEP)
#define WARP_COLUMNS (BYTES == 2 ? 64 : 32)
#define ACROSS (WARP_COLUMNS / 8)  // an instruction makes 16 x 8 entries
#define DOWN 4
#define B_ROW (COLUMNS * BYTES)
#define A_BYTES (ROWS * LINE)
#define STAGE_BYTES (A_BYTES + DEPTH * B_ROW)
#define A_COPIES (A_BYTES / CHUNK / THREADS)
#define B_COPIES (DEPTH * B_ROW / CHUNK / THREADS)

#if BYTES == 2
typedef f32 Sum;
struct Operands { u32 a[DOWN][4], b[ACROSS][2]; };

// ldmatrix reads one chunk of eight rows at once.
DEVICE u32 swizzle(u32 row) { return row % 8 * CHUNK; }
DEVICE u32 a_offset(u32 lane) { return lane % 16 * LINE + (lane / 16 * CHUNK ^ swizzle(lane)); }
DEVICE u32 b_offset(u32 lane) { return lane % 16 * B_ROW + (lane / 16 * CHUNK ^ swizzle(lane)); }

DEVICE void load(Operands &to, u32 stage, u32 a, u32 b, u32 step) {
#pragma unroll
    for (u32 i = 0; i < DOWN; i++)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to.a[i][0]), "=r"(to.a[i][1]), "=r"(to.a[i][2]), "=r"(to.a[i][3])
                     : "r"(stage + (a ^ step * STEP * BYTES) + i * 16 * LINE));
#pragma unroll
    for (u32 j = 0; j < ACROSS; j += 2)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to.b[j][0]), "=r"(to.b[j][1]), "=r"(to.b[j + 1][0]), "=r"(to.b[j + 1][1])
                     : "r"(stage + (b ^ j * CHUNK) + step * STEP * B_ROW));
}

DEVICE void multiply(Sum (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Through shared memory, so that whole lines are written.
DEVICE void store(u8 *c, u32 stride, const Sum (&sums)[DOWN][ACROSS][4], u32 warp, u32 lane) {
    u8 *const mine = shared + warp * 64 * LINE;
    sync_block();
#pragma unroll
    for (u32 part = 0; part < 2 * DOWN * ACROSS; part++) {
        const u32 eighth = part / ACROSS, j = part % ACROSS;
        const Sum *const two = sums[eighth / 2][j] + eighth % 2 * 2;
        *(u32 *)(mine + (eighth * 8 + lane / 4) * LINE + (j * CHUNK ^ swizzle(lane / 4)) + lane % 4 * 4) =
            pair(two[0], two[1]);
    }
    __syncwarp();
#pragma unroll
    for (u32 part = 0; part < 16; part++) {
        const u32 row = part * 4 + lane / 8, along = lane % 8 * CHUNK;
        *(u32x4 *)(c + row * stride + along) = *(const u32x4 *)(mine + row * LINE + (along ^ swizzle(row)));
    }
}

#else
typedef f64 Sum;
struct Operands { f64 a[DOWN][STEP / 2], b[ACROSS][STEP / 4]; };

// Half a warp reads two chunks of four rows at once.
DEVICE u32 swizzle(u32 row) { return row % 4 * 2 * CHUNK; }
DEVICE u32 a_offset(u32 lane) { return lane / 4 * LINE + (lane % 4 * BYTES ^ swizzle(lane / 4)); }
DEVICE u32 b_offset(u32 lane) { return lane % 4 * B_ROW + (lane / 4 * BYTES ^ swizzle(lane)); }

DEVICE f64 entry(u32 address) {
    f64 value;
    asm volatile("ld.shared.f64 %0, [%1];" : "=d"(value) : "r"(address));
    return value;
}

DEVICE void load(Operands &to, u32 stage, u32 a, u32 b, u32 step) {
#pragma unroll
    for (u32 quad = 0; quad < STEP / 4; quad++) {
        const u32 k = step * STEP + quad * 4;
#pragma unroll
        for (u32 i = 0; i < 2 * DOWN; i++) to.a[i / 2][2 * quad + i % 2] = entry(stage + (a ^ k * BYTES) + i * 8 * LINE);
#pragma unroll
        for (u32 j = 0; j < ACROSS; j++) to.b[j][quad] = entry(stage + (b ^ j % 2 * 64) + j / 2 * LINE + k * B_ROW);
    }
}

// Hopper runs the older m8n8k4 at half its rate.
DEVICE void multiply(Sum (&c)[4], const f64 (&a)[STEP / 2], const f64 (&b)[STEP / 4]) {
#if __CUDA_ARCH__ < 900
#pragma unroll
    for (u32 i = 0; i < STEP / 2; i++)
        asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                     : "+d"(c[i % 2 * 2]), "+d"(c[i % 2 * 2 + 1]) : "d"(a[i]), "d"(b[i / 2]));
#elif STEP == 4
    asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3]) : "d"(a[0]), "d"(a[1]), "d"(b[0]));
#else
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
                 : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#endif
}

DEVICE void store(u8 *c, u32 stride, const Sum (&sums)[DOWN][ACROSS][4], u32 warp, u32 lane) {
#pragma unroll
    for (u32 part = 0; part < 2 * DOWN * ACROSS; part++) {
        const u32 eighth = part / ACROSS, j = part % ACROSS;
        const Sum *const two = sums[eighth / 2][j] + eighth % 2 * 2;
        *(f64x2 *)(c + (eighth * 8 + lane / 4) * stride + (j * 4 + lane % 4) * CHUNK) = make_f64x2(two[0], two[1]);
    }
}
#endif

// One thread's share of the copies of a matrix: the same chunk of every few rows.
template <u32 ROW_BYTES> struct Copier {
    static const u32 APART = THREADS * CHUNK / ROW_BYTES;
    const u8 *from;
    u32 row, along;

    __device__ Copier(const u8 *corner, u32 stride)
        : row(thread_id() / (ROW_BYTES / CHUNK)), along(thread_id() % (ROW_BYTES / CHUNK) * CHUNK) {
        from = corner + row * stride + along;
    }

    __device__ void copy(u32 tile, u32 stride, u32 part, bool wanted) const {
        const u32 to = tile + row * ROW_BYTES + (along ^ swizzle(row + part * APART % 8)) + part * APART * ROW_BYTES;
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
                     :: "r"(to), "l"(from + (u64)(part * APART) * stride), "r"((u32)wanted));
    }
};

// Ends this slice's copies, and waits until the oldest slice has come for every thread.
DEVICE void await_oldest() {
    asm volatile("cp.async.commit_group; cp.async.wait_group %0;" :: "n"(STAGES - 2) : "memory");
    sync_block();
}

KERNEL_OF(THREADS, 256 / THREADS) gemm(u8 *RESTRICT c, const u8 *RESTRICT a, const u8 *RESTRICT b, u32 order, u32 pitch) {
    const u32 stride = pitch * BYTES, slices = (order + DEPTH - 1) / DEPTH, warp = thread_id() / 32, lane = thread_id() % 32;
    const u32x2 place = place_of(block_id(), pitch / ROWS, pitch / COLUMNS);
    const u32 down = warp % (ROWS / 64) * 64, across = warp / (ROWS / 64) * WARP_COLUMNS * BYTES;
    const u32 a_read = down * LINE + a_offset(lane), b_read = A_BYTES + across + b_offset(lane);
    Copier<LINE> a_copier(a + place.y * ROWS * stride, stride);
    Copier<B_ROW> b_copier(b + place.x * B_ROW, stride);

    // Share `share` of `shares` of the next slice.
    const auto copy = [&](u32 stage, u32 share, u32 shares, bool wanted) {
#pragma unroll
        for (u32 part = 0; part < A_COPIES + B_COPIES; part++) {
            if (part * shares / (A_COPIES + B_COPIES) != share) continue;
            if (part < A_COPIES) a_copier.copy(stage, stride, part, wanted);
            else b_copier.copy(stage + A_BYTES, stride, part - A_COPIES, wanted);
        }
        if (share == shares - 1) a_copier.from += LINE, b_copier.from += DEPTH * stride;
    };

    const u32 first = shared_start(), last = first + (STAGES - 1) * STAGE_BYTES;
#pragma unroll
    for (u32 slice = 0; slice < STAGES - 1; slice++) {
        if (slice) asm volatile("cp.async.commit_group;");
        copy(first + slice * STAGE_BYTES, 0, 1, slice < slices);
    }
    Sum sums[DOWN][ACROSS][4] = {};
    Operands operands[2];
    await_oldest();
    load(operands[0], first, a_read, b_read, 0);

#pragma unroll 1
    for (u32 slice = 0, reading = first, writing = last; slice < slices; slice++) {
#pragma unroll
        for (u32 step = 0; step < STEPS; step++) {
            if (step == STEPS - 1) {
                await_oldest();
                writing = reading;
                reading = reading == last ? first : reading + STAGE_BYTES;
            }
            load(operands[(step + 1) % 2], reading, a_read, b_read, (step + 1) % STEPS);
            copy(writing, step, STEPS - 1, slice + STAGES - 1 < slices);
            // Back and forth, so that each instruction shares an operand with the one before.
#pragma unroll
            for (u32 part = 0; part < DOWN * ACROSS; part++) {
                const u32 j = part / DOWN, i = j % 2 ? DOWN - 1 - part % DOWN : part % DOWN;
                multiply(sums[i][j], operands[step % 2].a[i], operands[step % 2].b[j]);
            }
        }
    }
    store(c + (place.y * ROWS + down) * stride + place.x * B_ROW + across, stride, sums, warp, lane);
}
