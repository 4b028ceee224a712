// Stands in for libcuda and NVML: two H100s, of which the second has the flaw that $FLAW names.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static __thread intptr_t current;
static int has(intptr_t card, const char *flaw) { return card == 1 && !strcmp(getenv("FLAW"), flaw); }

int cuInit(int flags) { if (has(1, "crash")) abort(); return has(1, "no start") ? 999 : 0; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_UNKNOWN"; return 0; }
int cuDeviceGetCount(int *count) { *count = has(1, "missing") ? 1 : 2; return 0; }
int cuDeviceGet(int *card, int ordinal) { *card = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int card) { strcpy(name, "NVIDIA H100 80GB HBM3"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int card) { *bytes = 79ull << 30; return 0; }
int cuDeviceGetUuid(char *uuid, int card) { memset(uuid, 0, 16); uuid[15] = card; return 0; }
int cuDevicePrimaryCtxRetain(intptr_t *context, int card) {
    if (has(card, "hang")) pause();
    *context = card;
    return has(card, "no context") ? 999 : 0;
}
int cuCtxSetCurrent(intptr_t context) { current = context; return 0; }
int cuModuleLoadData(void **module, const char *ptx) { return !strstr(ptx, ".entry fill"); }
int cuModuleGetFunction(void **function, void *module, const char *name) { return strcmp(name, "fill"); }
int cuMemAlloc_v2(void **pointer, size_t bytes) { *pointer = calloc(bytes, 1); return 0; }
int cuMemcpyDtoH_v2(void *to, void *from, size_t bytes) { memcpy(to, from, bytes); return 0; }
int cuLaunchKernel(void *f, int blocks, int y, int z, int threads, int ty, int tz, int shared, void *s, uint32_t ***p) {
    for (uint32_t i = 0; i < blocks * threads; i++) (*p[0])[i] = i * 2654435761u;
    (*p[0])[77] ^= has(current, "wrong word");
    return 0;
}

// NVML numbers the cards the other way round.
int nvmlInit_v2(void) { return has(1, "no nvml"); }
int nvmlSystemGetDriverVersion(char *text, int size) { strcpy(text, "580.1"); return 0; }
int nvmlDeviceGetCount_v2(int *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(int index, intptr_t *card) { *card = 1 - index; return 0; }
int nvmlDeviceGetUUID(intptr_t card, char *text, int size) {
    sprintf(text, "GPU-00000000-0000-0000-0000-%012d", (int)card);
    return 0;
}
int nvmlDeviceGetUtilizationRates(intptr_t card, int *rates) { *rates = 97 * has(card, "neighbour"); return 0; }
int nvmlDeviceGetMemoryInfo_v2(intptr_t card, uint64_t *memory) {
    memory[4] = has(card, "neighbour") << 29;
    return *memory != 0x2000028;
}
int nvmlDeviceGetEnforcedPowerLimit(intptr_t card, int *mw) { *mw = has(card, "capped") ? 400000 : 700000; return 0; }
int nvmlDeviceGetPowerManagementDefaultLimit(intptr_t card, int *mw) { *mw = 700000; return 0; }
int nvmlDeviceGetTotalEccErrors(intptr_t card, int uncorrected, int lifetime, uint64_t *count) {
    *count = uncorrected && !lifetime ? 2 * has(card, "ecc") : 9;
    return 0;
}
