// What a library's transform needs around it. One thread takes one run of words, and all are in natural order.

DEVICE Share row_share(Shares shares, Number number) { return shares[(u32)global_id() / number.runs]; }

DEVICE void place_shares(Share *places, Shares shares, Number number) {
    const u32 height = number.length / (RUN * number.runs);
    UNROLLED(k, 0, RUN) places[k] = shares[height + (u32)global_id() % number.runs * RUN + k];
}

KERNEL to_words(GLOBAL const f64x2 *signal, Number number, Shares inverses, GLOBAL i64 *carries,
                GLOBAL u32 *round_off, GLOBAL i32x4 *all_words) {
    const u32 run = (u32)global_id();
    Share places[RUN];
    f64 values[RUN];
    i32 words[RUN];
    u32 worst = 0;
    UNROLLED(k, 0, LANES) {
        const f64x2 pair = signal[run * LANES + k];
        values[2 * k] = pair.x, values[2 * k + 1] = pair.y;
    }
    place_shares(places, inverses, number);
    carries[run] = tagged(round_run(words, values, number, row_share(inverses, number), places, &worst), 0);
    store_run(all_words, run, words);
    report_round_off(round_off, worst);
}

KERNEL from_words(GLOBAL f64x2 *signal, Number number, Shares weights, GLOBAL const i64 *carries,
                  GLOBAL const i32x4 *all_words, i32 addend) {
    const u32 run = (u32)global_id();
    const i64 carry = run ? untagged(carries[run - 1]) : untagged(carries[number.length / RUN - 1]) + addend;
    Share places[RUN];
    f64 values[RUN];
    i32 words[RUN];
    load_run(words, all_words, run);
    place_shares(places, weights, number);
    weigh_run(values, words, carry, number, row_share(weights, number), places);
    UNROLLED(k, 0, LANES) signal[run * LANES + k] = make_f64x2(values[2 * k], values[2 * k + 1]);
}

// The inverse weights allow for a transform of half the length, so half of each square is wanted.
KERNEL square_points(GLOBAL f64x2 *spectrum, u32 count) {
    if (global_id() >= count) return;
    const f64x2 z = spectrum[global_id()];
    spectrum[global_id()] = make_f64x2(0.5 * (z.x - z.y) * (z.x + z.y), z.x * z.y);
}
