// What both matrix-core kernels need. FORMAT is f16, bf16 or f64, as PTX spells it. Addresses in shared memory are u32.

#define QUOTE(word) #word
#define NAME_OF(word) QUOTE(word)
#define TYPE NAME_OF(FORMAT)

// A row of a tile in shared memory is one line of 128 bytes, whose 16-byte chunks are permuted against bank conflicts.
#define LINE 128
#define CHUNK 16

extern __shared__ __align__(1024) u8 shared[];

DEVICE u32 shared_start() { return (u32)__cvta_generic_to_shared(shared); }

// Tiles are taken in bands of BAND rows, a column at a time, so that those in flight share their inputs in the L2.
DEVICE u32x2 place_of(u32 tile, u32 rows, u32 columns) {
    const u32 first = tile / (BAND * columns) * BAND, height = min(rows - first, BAND), within = tile - first * columns;
    return make_u32x2(within / height, first + within % height);
}

#if BYTES == 2
DEVICE u32 pair(f32 low, f32 high) {
    u32 both;
    asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}
#endif
