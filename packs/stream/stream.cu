// The STREAM kernels. A block does one tile, so that the card sweeps memory in order.

#define COPY 0
#define MUL 1
#define ADD 2
#define TRIAD 3

DEVICE T formula(u32 op, T x, T y, T scalar) {
    return op == COPY ? x : op == MUL ? scalar * x : op == ADD ? x + y : x + scalar * y;
}

// `out` may be `x`, as in saxpy.
DEVICE void apply(u32 op, GLOBAL T *out, const GLOBAL T *x, const GLOBAL T *y, T scalar, u64 count) {
    const u64 tile = THREADS * VECTORS, first = block_id() * tile + thread_id();
    if ((block_id() + 1) * tile * LANES > count) {
        for (u64 i = block_id() * tile * LANES + thread_id(); i < count; i += THREADS)
            out[i] = formula(op, x[i], y[i], scalar);
        return;
    }
    Vector xs[VECTORS], ys[VECTORS];
#pragma unroll
    for (u32 v = 0; v < VECTORS; v++) {
        xs[v] = load(x, first + v * THREADS);
        ys[v] = op >= ADD ? load(y, first + v * THREADS) : xs[v];
    }
#pragma unroll
    for (u32 v = 0; v < VECTORS; v++) {
#pragma unroll
        for (u32 lane = 0; lane < LANES; lane++) xs[v].at[lane] = formula(op, xs[v].at[lane], ys[v].at[lane], scalar);
        store(out, first + v * THREADS, xs[v]);
    }
}

#define STREAM_KERNEL(name, op)                                                                                \
    KERNEL_OF(THREADS, 1) name(GLOBAL T *out, const GLOBAL T *x, const GLOBAL T *y, T scalar, u64 count) { \
        apply(op, out, x, y, scalar, count);                                                                   \
    }

STREAM_KERNEL(copy, COPY)
STREAM_KERNEL(mul, MUL)
STREAM_KERNEL(add, ADD)
STREAM_KERNEL(triad, TRIAD)
