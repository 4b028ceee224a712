// The column pass: finish the inverse transform, round, carry, weigh, and start the next transform.
//
// A block owns LANES neighbouring columns, which is one run of words in every row of the number. Going down through
// the stages of a forward transform inverts one too, with the rows in an order that the host's tables allow for.

#define HEIGHT (UNITS * LAST)

// Where input m of first-stage butterfly `job` lies. The second half of the spectrum's rows are stored conjugated,
// in lane 1 of their mirror images: see rows.cl.
DEVICE GLOBAL f64x2 *point(GLOBAL f64x2 *spectrum, u32 job, u32 m, u32 run, u32 runs) {
    const u32 mirrored = m >= FIRST / 2, pair = mirrored ? HEIGHT / FIRST - job / LANES : job / LANES;
    GLOBAL f64x2 *nearest = spectrum + ((cell(pair, run, runs) * 2 + mirrored) * LANES + job % LANES);
    return nearest + (u64)runs * ((mirrored ? FIRST - 1 - m : m) * (HEIGHT / FIRST) * 2 * LANES);
}

DEVICE void read_columns(LOCAL f64x2 *tile, GLOBAL f64x2 *spectrum, Twiddles twiddles, u32 run, u32 runs) {
    EACH(job, FIRST_STRIDE) {
        f64x2 v[FIRST];
        UNROLLED(m, 0, FIRST) v[m] = fetch(point(spectrum, job, m, run, runs));
        UNROLLED(m, FIRST / 2, FIRST) v[m] = conjugate(v[m]);
        FORWARD(FIRST)(v);
        UNROLLED(m, 0, FIRST) POINT(job, FIRST, FIRST_STRIDE, m) = v[m];
    }
    keep_twiddles(tile, OWN(twiddles, 0));
    inner_down(tile);
}

DEVICE void write_columns(LOCAL f64x2 *tile, GLOBAL f64x2 *spectrum, u32 run, u32 runs) {
    EACH(job, FIRST_STRIDE) {
        f64x2 v[FIRST];
        UNROLLED(m, 0, FIRST) v[m] = POINT(job, FIRST, FIRST_STRIDE, m);
        INVERSE(FIRST)(v);
        UNROLLED(m, FIRST / 2, FIRST) v[m] = conjugate(v[m]);
        UNROLLED(m, 0, FIRST) *point(spectrum, job, m, run, runs) = v[m];
        if (job < LANES) {  // two rows are their own mirror images
            point(spectrum, job, 0, run, runs)[LANES] = conjugate(v[0]);
            point(spectrum, job, FIRST / 2, run, runs)[-LANES] = conjugate(v[FIRST / 2]);
        }
    }
}

// Output m of a unit belongs to this row of the tables and of the stored words.
#define ROW(unit, m) ((m) * UNITS + (unit))

// What the last stage of one unit needs from the tables.
typedef struct {
    f64x2 twiddle[LAST];
    Share rows[LAST], places[RUN];
} Factors;

DEVICE void look_up(Factors *factors, Twiddles twiddles, Shares shares, u32 unit, u32 run) {
    UNROLLED(m, 1, LAST) factors->twiddle[m] = (twiddles + unit)[ROW(0, m)];
    UNROLLED(m, 0, LAST) factors->rows[m] = (shares + unit)[ROW(0, m)];
    UNROLLED(k, 0, RUN) factors->places[k] = (shares + run * RUN)[HEIGHT + k];
}

// Returns the round-off.
DEVICE u32 round_unit(i32 words[LAST][RUN], i64 *carries, LOCAL const f64x2 *tile, u32 unit, Number number,
                      const Factors *factors) {
    f64x2 v[LANES][LAST];
    last_down(v, tile, unit, factors->twiddle);
    u32 worst = 0;
    UNROLLED(m, 0, LAST) {
        f64 values[RUN];
        UNROLLED(k, 0, RUN) values[k] = k % 2 ? v[k / 2][m].y : v[k / 2][m].x;
        carries[m] = round_run(words[m], values, number, factors->rows[m], factors->places, &worst);
    }
    return worst;
}

DEVICE void weigh_unit(i32 words[LAST][RUN], const i64 *carries, LOCAL f64x2 *tile, u32 unit, Number number,
                       const Factors *factors) {
    f64x2 v[LANES][LAST];
    UNROLLED(m, 0, LAST) {
        f64 values[RUN];
        weigh_run(values, words[m], carries[m], number, factors->rows[m], factors->places);
        UNROLLED(lane, 0, LANES) v[lane][m] = make_f64x2(values[2 * lane], values[2 * lane + 1]);
    }
    last_up(v, tile, unit, factors->twiddle);
}

DEVICE void send_carries(GLOBAL volatile i64 *all_carries, const i64 *carries, u32 tag, u32 unit, u32 run) {
    UNROLLED(m, 0, LAST) (all_carries + run * HEIGHT + unit)[ROW(0, m)] = tagged(carries[m], tag);
}

// Reads the carries into a unit's runs; if `waits` is 1, until they all have this tag.
// A row's first run follows the last run of the row below.
DEVICE void receive_carries(i64 *carries, GLOBAL const volatile i64 *all_carries, GLOBAL const u32 *below, u32 tag,
                            u32 waits, i32 addend, u32 unit, u32 run, u32 runs) {
    u32 rows[LAST], stale;
    UNROLLED(m, 0, LAST) rows[m] = run ? ROW(unit, m) : below[ROW(unit, m)];
    all_carries += ((run ? run : runs) - 1) * HEIGHT;
    do {
        stale = 0;
        UNROLLED(m, 0, LAST) carries[m] = all_carries[rows[m]];
        UNROLLED(m, 0, LAST) stale |= (u32)carries[m] ^ tag;
    } while (stale & waits);
    UNROLLED(m, 0, LAST) carries[m] = untagged(carries[m]);
    carries[0] += run || unit ? 0 : addend;
}

#define PASS_PARAMETERS \
    GLOBAL f64x2 *spectrum, Twiddles twiddles, Number number, Shares weights, Shares inverses, GLOBAL i64 *all_carries

// The first half of the pass: from the spectrum to words and carries.
KERNEL_OF(THREADS, RESIDENT) to_words(PASS_PARAMETERS, GLOBAL u32 *round_off, GLOBAL i32x4 *all_words) {
    DECLARE_TILE;
    const u32 run = block_id();
    read_columns(tile, spectrum, twiddles, run, number.runs);
    EACH(unit, UNITS) {
        Factors factors;
        i32 words[LAST][RUN];
        i64 carries[LAST];
        look_up(&factors, twiddles, inverses, unit, run);
        const u32 worst = round_unit(words, carries, tile, unit, number, &factors);
        send_carries(all_carries, carries, 0, unit, run);
        UNROLLED(m, 0, LAST) store_run(all_words, run * HEIGHT + ROW(unit, m), words[m]);
        report_round_off(round_off, worst);
    }
}

// The second half: from words and carries, plus `addend`, to the spectrum.
KERNEL_OF(THREADS, RESIDENT)
from_words(PASS_PARAMETERS, GLOBAL const u32 *below, GLOBAL const i32x4 *all_words, i32 addend) {
    DECLARE_TILE;
    const u32 run = block_id();
    keep_twiddles(tile, OWN(twiddles, 0));
    EACH(unit, UNITS) {
        Factors factors;
        i32 words[LAST][RUN];
        i64 carries[LAST];
        UNROLLED(m, 0, LAST) load_run(words[m], all_words, run * HEIGHT + ROW(unit, m));
        look_up(&factors, twiddles, weights, unit, run);
        receive_carries(carries, all_carries, below, 0, 0, addend, unit, run, number.runs);
        weigh_unit(words, carries, tile, unit, number, &factors);
    }
    inner_up(tile);
    write_columns(tile, spectrum, run, number.runs);
}

// Both halves, with the words kept in registers. Each block waits for the carries of the block before it, which the
// device started earlier. Block 0 only makes carries; one more block at the end does its columns again, in full.
KERNEL_OF(THREADS, RESIDENT)
carry_columns(PASS_PARAMETERS, GLOBAL u32 *round_off, GLOBAL const u32 *below, i32 addend, u32 tag) {
    DECLARE_TILE;
    const u32 run = block_id() == number.runs ? 0 : block_id();
    // The last block must not overwrite what block 0 has yet to read.
    if (block_id() == number.runs)
        while ((*(GLOBAL volatile i64 *)all_carries & 1) != tag) {}
    read_columns(tile, spectrum, twiddles, run, number.runs);
    u32 worst = 0;
    EACH(unit, UNITS) {
        Factors factors;
        i32 words[LAST][RUN];
        i64 carries[LAST];
        look_up(&factors, twiddles, inverses, unit, run);
        worst = max(worst, round_unit(words, carries, tile, unit, number, &factors));
        send_carries(all_carries, carries, tag, unit, run);
        look_up(&factors, twiddles, weights, unit, run);
        receive_carries(carries, all_carries, below, tag, block_id() > 0, addend, unit, run, number.runs);
        weigh_unit(words, carries, tile, unit, number, &factors);
    }
    inner_up(tile);
    if (block_id()) write_columns(tile, spectrum, run, number.runs);
    report_round_off(round_off, worst);
}
