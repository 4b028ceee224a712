// For each pixel of [-1.5, 0.5) x [-1, 1), the steps of z = z^2 + c, up to LIMIT, before |z| exceeds 2.
// A thread does four neighbours, which are independent chains and share a 32-bit store.
// Rows lie `words` 32-bit words apart.

KERNEL_OF(THREADS, 1) mandelbrot(GLOBAL u32 *counts, u32 pixels, u32 words, f64 quarter_pixel) {
    const u32 word = (u32)global_id(), row = word / words, column = word % words * 4;
    if (row >= pixels) return;
    const f64 ci = (i32)(4 * row - 2 * pixels) * quarter_pixel;
    f64 cr[4], zr[4], zi[4];
#pragma unroll
    for (u32 p = 0; p < 4; p++) {
        zr[p] = cr[p] = (i32)(4 * (column + p) - 3 * pixels) * quarter_pixel;
        zi[p] = ci;
    }

    // A point that has left never returns: it grows to infinity or NaN, and neither compares as inside.
    u32 packed = 0;
    for (u32 step = 0; step < LIMIT; step += STRIDE) {
        u32 inside = 0;
#pragma unroll
        for (u32 repeat = 0; repeat < STRIDE; repeat++) {
            inside = 0;
#pragma unroll
            for (u32 p = 0; p < 4; p++) {
                const f64 zi2 = zi[p] * zi[p];
                if (zr[p] * zr[p] + zi2 <= 4.0) inside += 1u << 8 * p;
                zi[p] = (zr[p] + zr[p]) * zi[p] + ci;
                zr[p] = zr[p] * zr[p] + (cr[p] - zi2);
            }
            packed += inside;
        }
        if (!inside) break;
    }
    counts[word] = packed;
}
