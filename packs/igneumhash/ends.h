// The two ends of every hash: the seed from the nonce, and the hash from the seed and the mix.

DEVICE Digest hash_nonce(const Job *job, u64 nonce) {
    Block m = {{0}};
    m.part[0] = job->header, m.w[8] = big_endian((u32)(nonce >> 32)), m.w[9] = big_endian((u32)nonce);
    return next_chain(job->seed_chain, m, 40, CHUNK_END | ROOT);
}

// `text` is the seed, then the mix.
DEVICE Digest hash_mix(const Job *job, Block text) {
    Block m, rest = {{0}};
    UNROLL for (int k = 0; k < 16; k++) m.w[k] = straddle(k ? text.w[k - 1] : job->final_carry, text.w[k], 3);
    rest.w[0] = text.w[15] >> 24;
    return next_chain(next_chain(job->final_chain, m, 64, 0), rest, 1, CHUNK_END | ROOT);
}
