// Between a weighted transform's doubles and balanced integer words (Crandall and Fagin, 1994).
//
// Word j of a number of p bits starts at bit ceil(p j / length). Its excess is -p j mod length, and its weight is
// 2^(excess / length). A row's excess and a place's add up, and their weights multiply.
//
// Carries travel within a run of RUN words. The carry out of a run does not wait for the carry into it, which the
// run's first three words absorb afterwards. That leaves every run independent.

#define RUN (2 * LANES)

typedef struct {
    u32 length;      // in words
    u32 small_bits;  // p / length
    u32 big_below;   // p % length: a word with a smaller excess has one more bit
    u32 runs;        // in a row
} Number;

// A row's or a place's share of a weight, or of its inverse. The shares are made for excesses whose sum wraps:
// a row's excess is stored less the length, with a factor to match.
typedef struct __attribute__((aligned(16))) {
    f64 factor;
    i32 excess, unused;
} Share;

typedef GLOBAL const Share *Shares;  // the rows', then the places'

// -1 where the sum of the excesses does not wrap after all, else 0.
DEVICE i32 shortfall(Share row, Share place) { return (row.excess + place.excess) >> 31; }

DEVICE u32 word_bits(Number number, Share row, Share place) {
    const u32 sum = row.excess + place.excess;
    return number.small_bits + ((min(sum, sum + number.length) - number.big_below) >> 31);
}

// x * 2^power, on the integer pipe.
DEVICE f64 scaled(f64 x, i32 power) { return join_f64(high_half(x) + power * (1 << 20), low_half(x)); }

// Takes the low bits of `sum`, as a signed word, and leaves the carry.
DEVICE i32 take_word(i64 *sum, u32 bits) {
    const i32 word = low_bits((i32)*sum, bits);
    *sum = (*sum >> bits) + ((u32)word >> 31);
    return word;
}

// Unweights and rounds one run, and returns its carry. `worst` keeps the high half of the largest round-off's
// double, as an integer, in which order a NaN is larger than any number.
DEVICE i64 round_run(i32 *words, const f64 *values, Number number, Share row, const Share *places, u32 *worst) {
    const f64 rounder = 6755399441055744.0;  // 1.5 * 2^52: adding it leaves an integer in the low bits
    i64 carry = 0;
    UNROLLED(k, 0, RUN) {
        const f64 inverse = scaled(row.factor * places[k].factor, shortfall(row, places[k]));
        const f64 rounded = fma(values[k], inverse, rounder);
        *worst = max(*worst, high_half(fma(values[k], inverse, rounder - rounded)) & 0x7fffffffu);
        carry += (i64)(f64_bits(rounded) - f64_bits(rounder));
        words[k] = take_word(&carry, word_bits(number, row, places[k]));
    }
    return carry;
}

DEVICE void weigh_run(f64 *values, const i32 *words, i64 carry, Number number, Share row, const Share *places) {
    UNROLLED(k, 0, RUN) {
        i32 word = words[k];
        if (k < 2) {
            carry += word;
            word = take_word(&carry, word_bits(number, row, places[k]));
        } else if (k == 2) {
            word += (i32)carry;
        }
        values[k] = word * scaled(row.factor * places[k].factor, -shortfall(row, places[k]));
    }
}

DEVICE void load_run(i32 *words, GLOBAL const i32x4 *all_words, u32 run) {
    UNROLLED(k, 0, RUN / 4) {
        const i32x4 four = all_words[run * (RUN / 4) + k];
        words[4 * k] = four.x, words[4 * k + 1] = four.y, words[4 * k + 2] = four.z, words[4 * k + 3] = four.w;
    }
}

DEVICE void store_run(GLOBAL i32x4 *all_words, u32 run, const i32 *words) {
    UNROLLED(k, 0, RUN / 4)
        all_words[run * (RUN / 4) + k] = make_i32x4(words[4 * k], words[4 * k + 1], words[4 * k + 2], words[4 * k + 3]);
}

DEVICE void report_round_off(GLOBAL u32 *round_off, u32 worst) {
    if (worst > *round_off) atomic_max32(round_off, worst);
}

// A stored carry has a tag in its lowest bit, so that a reader can tell this iteration's from the last one's.
DEVICE i64 tagged(i64 carry, u32 tag) { return carry * 2 + tag; }
DEVICE i64 untagged(i64 stored) { return stored >> 1; }

// Keeps the range of a sample of the words over many calls. Laps that all ended alike leave a single value.
KERNEL note_lap(GLOBAL const u32 *words, GLOBAL u32 *range) {
    const u32 sample = words[0] ^ rol32(words[1], 16);
    range[0] = max(range[0], sample);
    range[1] = max(range[1], ~sample);
}
