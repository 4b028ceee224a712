// As empty as a kernel can be and still prove that it ran.
KERNEL tick(GLOBAL u32 *count) { atomic_add32(count, 1u); }
