// The row pass: finish the transform, square, and start the inverse.
//
// Two words make one complex point, so frequency k must meet frequency -k. The column pass leaves row r in lane 0 and
// the conjugate of row -r in lane 1. The same transform of both lanes then puts each pair side by side.

#define CELL (2 * COLUMNS)

DEVICE GLOBAL f64x2 *point(GLOBAL f64x2 *spectrum, u32 pair, u32 at) {
    return spectrum + (cell(pair, at / CELL, PIECES * TILE / CELL) * CELL + at % CELL);
}

// A cell holds one lane after the other; the tile alternates them.
DEVICE u32 interleaved(u32 at) { return at / CELL * CELL + at % COLUMNS * 2 + at / COLUMNS % 2; }

// A table of the last stage's twiddles would be half the size of the data. Each is a factor that is common to all
// rows, times 1 + the row's nudge, which rounds better than a plain product.
DEVICE f64x2 nudged(f64x2 common, f64x2 nudge) {
    return make_f64x2(fma(common.x, nudge.x, fma(-common.y, nudge.y, common.x)),
                      fma(common.x, nudge.y, fma(common.y, nudge.x, common.y)));
}

// w[m] = root * exp(-2 pi i m / 8)
DEVICE void eighth_turns(f64x2 w[8], f64x2 root) {
    const f64 half_root_2 = 0.70710678118654752440;
    w[0] = root;
    w[1] = make_f64x2((root.x + root.y) * half_root_2, (root.y - root.x) * half_root_2);
    UNROLLED(m, 2, 8) w[m] = make_f64x2(w[m - 2].y, -w[m - 2].x);
}

// With a = Z(k), b = conj Z(-k) and w = exp(-2 pi i k / points), each becomes its square less (1 + w) (a - b)^2 / 4.
DEVICE void square_pair(f64x2 *a, f64x2 *b, f64x2 w) {
    const f64x2 d = make_f64x2(a->x - b->x, a->y - b->y);
    const f64x2 both = times(make_f64x2(fma(d.x, d.x, -d.y * d.y), 2 * d.x * d.y),
                             make_f64x2(fma(w.x, -0.25, -0.25), -0.25 * w.y));
    *a = make_f64x2(fma(a->x, a->x, fma(-a->y, a->y, both.x)), fma(2 * a->x, a->y, both.y));
    *b = make_f64x2(fma(b->x, b->x, fma(-b->y, b->y, both.x)), fma(2 * b->x, b->y, both.y));
}

KERNEL_OF(THREADS, RESIDENT) square_rows(GLOBAL f64x2 *spectrum, Twiddles twiddles) {
    DECLARE_TILE;
    const u32 pair = block_id() / PIECES, start = block_id() % PIECES * TILE;
    Twiddles own = OWN(twiddles, block_id());

    EACH(job, FIRST_STRIDE) {
        f64x2 v[FIRST];
        UNROLLED(m, 0, FIRST) v[m] = fetch(point(spectrum, pair, start + job) + m * FIRST_STRIDE * BAND);
        UNROLLED(m, 1, FIRST) v[m] = times(v[m], own[OWN_FIRST + m]);
        FORWARD(FIRST)(v);
        UNROLLED(m, 0, FIRST) POINT(interleaved(job), FIRST, FIRST_STRIDE, m) = v[m];
    }
    keep_twiddles(tile, own);
    inner_down(tile);

    EACH(unit, UNITS) {
        f64x2 twiddle[LAST], v[LANES][LAST], w[LAST];
        UNROLLED(m, 1, LAST) twiddle[m] = nudged((twiddles + unit)[m * UNITS], KEPT[m]);
        last_down(v, tile, unit, twiddle);
        eighth_turns(w, twiddle[1]);
        UNROLLED(m, 0, LAST) square_pair(&v[0][m], &v[1][m], w[m]);
        last_up(v, tile, unit, twiddle);
    }

    inner_up(tile);
    EACH(job, FIRST_STRIDE) {
        f64x2 v[FIRST];
        UNROLLED(m, 0, FIRST) v[m] = POINT(interleaved(job), FIRST, FIRST_STRIDE, m);
        INVERSE(FIRST)(v);
        UNROLLED(m, 1, FIRST) v[m] = times(v[m], conjugate(KEPT[OWN_FIRST + m]));
        UNROLLED(m, 0, FIRST) point(spectrum, pair, start + job)[m * FIRST_STRIDE * BAND] = v[m];
    }
}

#if PIECES > 1
// A row that is too long for shared memory takes one more stage, in global memory, which cuts it into PIECES rows.
KERNEL cut_rows(GLOBAL f64x2 *spectrum, Twiddles twiddles) {
    const u32 pair = (u32)global_id() / TILE;
    GLOBAL f64x2 *first = point(spectrum, pair, (u32)global_id() % TILE);
    f64x2 v[PIECES];
    UNROLLED(m, 0, PIECES) v[m] = first[m * TILE * BAND];
    UNROLLED(m, 1, PIECES) v[m] = times(v[m], twiddles[pair * PIECES + m]);
    FORWARD(PIECES)(v);
    UNROLLED(m, 0, PIECES) first[m * TILE * BAND] = v[m];
}

KERNEL join_rows(GLOBAL f64x2 *spectrum, Twiddles twiddles) {
    const u32 pair = (u32)global_id() / TILE;
    GLOBAL f64x2 *first = point(spectrum, pair, (u32)global_id() % TILE);
    f64x2 v[PIECES];
    UNROLLED(m, 0, PIECES) v[m] = first[m * TILE * BAND];
    INVERSE(PIECES)(v);
    UNROLLED(m, 1, PIECES) v[m] = times(v[m], conjugate(twiddles[pair * PIECES + m]));
    UNROLLED(m, 0, PIECES) first[m * TILE * BAND] = v[m];
}
#endif
