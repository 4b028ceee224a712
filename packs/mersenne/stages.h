// LANES interleaved Fourier transforms of FIRST * INNER * LAST points, in place in one block's shared memory.
//
// Both passes go down through the three stages, work on the result, and come back up through their inverses, so
// nothing is ever reordered. A stage twiddles its inputs by the part of the frequency that is known so far. In a row
// that part includes the row's own number, which saves a separate twiddle between the two passes.
//
// The last stage works on a unit: LAST points of every lane, in one thread's registers.

#define UNIT (LAST * LANES)
#define UNITS (FIRST * INNER)
#define TILE (UNIT * UNITS)
#define FIRST_STRIDE (TILE / FIRST)

// A spare slot after each unit avoids bank conflicts, and holds the unit's twiddle for the inner stage.
#define SLOT(point) ((point) + (point) / UNIT)
#define SPARE(unit) ((unit) * SLOT(UNIT) + UNIT)

// A row's own twiddles, as tables.py lays them out. Those before the inner stage's are kept after the tile.
#define OWN(twiddles, row) ((twiddles) + LAST * UNITS + (row) * (OWN_INNER + UNITS))
#define OWN_FIRST LAST
#define OWN_INNER (OWN_FIRST + FIRST)
#define KEPT (tile + SLOT(TILE))

#if IS_CUDA
#define DECLARE_TILE extern __shared__ f64x2 tile[]
#else
#define DECLARE_TILE SHARED f64x2 tile[SLOT(TILE) + OWN_INNER]
#endif

// Where the inner stage has a butterfly for each unit, a warp's units come from its own butterflies.
#if IS_CUDA && INNER == UNIT && THREADS % 32 == 0
#define sync_units() __syncwarp()
#else
#define sync_units() sync_block()
#endif

#define GLUE(a, b) a##b
#define FORWARD(radix) GLUE(forward_, radix)
#define INVERSE(radix) GLUE(inverse_, radix)

// Shares `count` jobs among the block's threads.
#define EACH(job, count)                                                                    \
    for (u32 turn = 0, job = thread_id(); turn * THREADS < (count); turn++, job += THREADS) \
        if ((count) % THREADS == 0 || job < (count))

// Input m of a stage's butterfly `job`. With the offset outside the sum, the compiler keeps one address for all m.
#define POINT(job, radix, stride, m) \
    (tile + SLOT((job) / (stride) * ((radix) * (stride)) + (job) % (stride)))[(m) * SLOT(stride)]
#define INNER_TWIDDLE(job, m) (tile + (job) / UNIT * INNER * SLOT(UNIT))[SPARE(m)]

// Not RESTRICT: the compiler would keep the way down's twiddles for the way up, and spill them.
typedef GLOBAL const f64x2 *Twiddles;

// The spectrum is stored in cells: a few neighbouring columns of a row, then the same of its mirror image. The cells
// of BAND such pairs of rows lie together, which gives the column pass longer pieces of memory.
DEVICE u32 cell(u32 pair, u32 run, u32 runs) { return (pair / BAND * runs + run) * BAND + pair % BAND; }

DEVICE f64x2 times(f64x2 a, f64x2 b) { return make_f64x2(fma(a.x, b.x, -a.y * b.y), fma(a.x, b.y, a.y * b.x)); }
DEVICE f64x2 conjugate(f64x2 a) { return make_f64x2(a.x, -a.y); }

DEVICE void keep_twiddles(LOCAL f64x2 *tile, Twiddles own) {
    EACH(k, OWN_INNER) KEPT[k] = own[k];
    EACH(unit, UNITS) tile[SPARE(unit)] = own[OWN_INNER + unit];
}

DEVICE void inner_down(LOCAL f64x2 *tile) {
    sync_block();
    EACH(job, TILE / INNER) {
        f64x2 v[INNER];
        UNROLLED(m, 0, INNER) v[m] = POINT(job, INNER, UNIT, m);
        UNROLLED(m, 1, INNER) v[m] = times(v[m], INNER_TWIDDLE(job, m));
        FORWARD(INNER)(v);
        UNROLLED(m, 0, INNER) POINT(job, INNER, UNIT, m) = v[m];
    }
    sync_units();
}

DEVICE void inner_up(LOCAL f64x2 *tile) {
    sync_units();
    EACH(job, TILE / INNER) {
        f64x2 v[INNER];
        UNROLLED(m, 0, INNER) v[m] = POINT(job, INNER, UNIT, m);
        INVERSE(INNER)(v);
        UNROLLED(m, 1, INNER) v[m] = times(v[m], conjugate(INNER_TWIDDLE(job, m)));
        UNROLLED(m, 0, INNER) POINT(job, INNER, UNIT, m) = v[m];
    }
    sync_block();
}

DEVICE void last_down(f64x2 v[LANES][LAST], LOCAL const f64x2 *tile, u32 unit, const f64x2 *twiddle) {
    UNROLLED(lane, 0, LANES) {
        UNROLLED(m, 0, LAST) v[lane][m] = tile[unit * SLOT(UNIT) + m * LANES + lane];
        UNROLLED(m, 1, LAST) v[lane][m] = times(v[lane][m], twiddle[m]);
        FORWARD(LAST)(v[lane]);
    }
}

DEVICE void last_up(f64x2 v[LANES][LAST], LOCAL f64x2 *tile, u32 unit, const f64x2 *twiddle) {
    UNROLLED(lane, 0, LANES) {
        INVERSE(LAST)(v[lane]);
        UNROLLED(m, 1, LAST) v[lane][m] = times(v[lane][m], conjugate(twiddle[m]));
        UNROLLED(m, 0, LAST) tile[unit * SLOT(UNIT) + m * LANES + lane] = v[lane][m];
    }
}
