// C = A B in 16 bits on Hopper's `wgmma`. The matrices are laid out as in gemm.cu.
// A block stays on its multiprocessor and makes one tile of 128 x COLUMNS after another. Its last warp orders bulk
// copies into a ring of STAGES, and two warpgroups multiply 64 rows each. The CLUSTER blocks of a cluster work one
// below the other, and each fetches a share of B for all. SUMS and OPERANDS spell out the instruction's long lists.

#define ROWS 128
#define DEPTH (LINE / 2)
#define BOXES (COLUMNS / 64)  // one copy of B brings 64 rows of a LINE
#define BOX_BYTES (DEPTH * LINE)
#define A_BYTES (ROWS * LINE)
#define STAGE_BYTES (A_BYTES + BOXES * BOX_BYTES)
#define SLAB_BYTES (16 * LINE)  // one copy of C takes a warp's 16 rows; each warp has SLABS of them
#define WARPS 8

struct __align__(64) TensorMap { u8 opaque[128]; };

// A barrier is in its first phase when made, and the phase before that counts as over.
struct Ring {
    u32 stage = 0, parity = 0;
    __device__ void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

DEVICE void await(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again; }"
                 :: "r"(barrier), "r"(parity) : "memory");
}

// Tells each block of the cluster that this warp has read the stage.
DEVICE void release(u32 barrier, u32 lane) {
#if CLUSTER > 1
    if (lane < CLUSTER)
        asm volatile("{ .reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far]; }"
                     :: "r"(barrier), "r"(lane) : "memory");
#else
    if (lane == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
#endif
}

DEVICE void sync_cluster() {
    __syncwarp();
#if CLUSTER > 1
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#else
    sync_block();
#endif
}

// What lies outside the matrix comes as zeros, and is not written.
#define FETCH "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"

template <u32 BLOCKS> DEVICE void fetch(u32 to, const TensorMap &map, u32 column, u32 row, u32 barrier) {
    if (BLOCKS == 1)
        asm volatile(FETCH " [%0], [%1, {%2, %3}], [%4];" :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
    else
        asm volatile(FETCH ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                     :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"((u16)((1 << BLOCKS) - 1)) : "memory");
}

// Swizzled lines in groups of eight. The next 64 columns of B lie a box further on; for A that field is unused.
DEVICE u64 descriptor(u32 address) {
    return (u64)(1u << 30 | 8 * LINE / 16) << 32 | (BOX_BYTES / 16 << 16 | (address & 0x3FFFF) / 16);
}

// B is row-major, which the instruction calls transposed.
DEVICE void multiply(f32 (&sums)[COLUMNS / 2], u64 a, u64 b, u32 keep) {
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " KEEP ", 0; "
                 "wgmma.mma_async.sync.aligned.m64n" NAME_OF(COLUMNS) "k16.f32." TYPE "." TYPE " " OPERANDS ", keep, 1, 1, 0, 1; }"
                 : SUMS : "l"(a), "l"(b), "r"(keep));
}

// Keeps the compiler from using the sums on the wrong side of a fence or a wait.
DEVICE void pin(f32 (&sums)[COLUMNS / 2]) { asm volatile("" : SUMS :: "memory"); }

extern "C" __global__ void __launch_bounds__(32 * (WARPS + 1), 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
gemm(const __grid_constant__ TensorMap c, const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, u32 order) {
    const u32 stages = shared_start(), slabs = stages + STAGES * STAGE_BYTES;
    const u32 full = slabs + WARPS * SLABS * SLAB_BYTES, empty = full + 8 * STAGES;
    // The shuffle shows the compiler that a warp's addresses can live in uniform registers.
    const u32 warp = __shfl_sync(~0u, thread_id() / 32, 0), lane = thread_id() % 32, rank = block_id() % CLUSTER;
    const u32 rows = (order + CLUSTER * ROWS - 1) / (CLUSTER * ROWS), columns = (order + COLUMNS - 1) / COLUMNS;
    const u32 slices = (order + DEPTH - 1) / DEPTH, first = block_id() / CLUSTER, clusters = grid_blocks() / CLUSTER;

    if (thread_id() < STAGES) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(full + 8 * lane));
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(empty + 8 * lane), "n"(WARPS * CLUSTER));
        asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
    }
    sync_cluster();

    Ring ring;
    if (warp == WARPS) {
        for (u32 tile = first; lane == 0 && tile < rows * columns; tile += clusters) {
            const u32x2 place = place_of(tile, rows, columns);
#pragma unroll 1
            for (u32 slice = 0; slice < slices; slice++, ring.advance()) {
                const u32 to = stages + ring.stage * STAGE_BYTES, barrier = full + 8 * ring.stage;
                await(empty + 8 * ring.stage, ring.parity ^ 1);
                asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "n"(STAGE_BYTES) : "memory");
                fetch<1>(to, a, slice * DEPTH, (place.y * CLUSTER + rank) * ROWS, barrier);
#pragma unroll
                for (u32 part = 0; part < BOXES / CLUSTER; part++) {
                    const u32 box = part * CLUSTER + rank;
                    fetch<CLUSTER>(to + A_BYTES + box * BOX_BYTES, b, place.x * COLUMNS + box * 64, slice * DEPTH, barrier);
                }
            }
        }
    } else {
        f32 sums[COLUMNS / 2] = {};  // left undefined, they make the compiler wait after every `wgmma`
        for (u32 tile = first; tile < rows * columns; tile += clusters) {
            u32 before = 0;
#pragma unroll 1
            for (u32 slice = 0; slice < slices; slice++, before = ring.stage, ring.advance()) {
                const u32 from = stages + ring.stage * STAGE_BYTES;
                const u64 a_from = descriptor(from + warp / 4 * 64 * LINE), b_from = descriptor(from + A_BYTES);
                await(full + 8 * ring.stage, ring.parity);
                pin(sums);
                asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
                for (u32 k = 0; k < DEPTH; k += 16) multiply(sums, a_from + k * 2 / 16, b_from + k * LINE / 16, k || slice);
                // This slice stays in flight, so that the cores never wait for the next.
                asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (slice) release(empty + 8 * before, lane);
            }
            asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
            pin(sums);
            release(empty + 8 * before, lane);

            const u32x2 place = place_of(tile, rows, columns);
#pragma unroll
            for (u32 box = 0; box < BOXES; box++) {
                const u32 slab = slabs + (warp * SLABS + box % SLABS) * SLAB_BYTES;
                if (lane == 0) asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(SLABS - 1) : "memory");
                __syncwarp();
#pragma unroll
                for (u32 part = 0; part < 4; part++) {
                    const f32 *const x = sums + box * 32 + part * 8;
                    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                                 :: "r"(slab + lane % 16 * LINE + ((2 * part + lane / 16) ^ lane % 8) * CHUNK),
                                    "r"(pair(x[0], x[1])), "r"(pair(x[2], x[3])), "r"(pair(x[4], x[5])), "r"(pair(x[6], x[7]))
                                 : "memory");
                }
                asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
                __syncwarp();
                if (lane == 0)
                    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;"
                                 :: "l"(&c), "r"(place.x * COLUMNS + box * 64), "r"((place.y * CLUSTER + rank) * ROWS + warp * 16), "r"(slab)
                                 : "memory");
            }
        }
        if (lane == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    }
    // No block may end while another can still signal it.
    sync_cluster();
}
