// A GPU driver without a GPU: libcuda.so.1, or with -DHIP libamdhip64.so. driver.py says what it does and does not do.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#ifdef HIP
#define NAMED(cuda, hip) hip
#else
#define NAMED(cuda, hip) cuda
#endif

// Both vendors number their errors alike.
enum { OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_IMAGE = 200, INVALID_HANDLE = 400, NOT_FOUND = 500, PEER_ENABLED = 704 };

typedef unsigned long u64;

static const char *setting(const char *name, const char *usual) { return getenv(name) ? getenv(name) : usual; }
static int last_error;

static int record(const char *name, const char *format, ...) {
    static FILE *log;
    if (log || (getenv("STANDIN_LOG") && (log = fopen(getenv("STANDIN_LOG"), "a")))) {
        va_list arguments;
        va_start(arguments, format);
        fputs(name, log), vfprintf(log, format, arguments), fputc('\n', log), fflush(log);
        va_end(arguments);
    }
    const char *fault = setting("STANDIN_FAULT", "");
    if (strncmp(fault, name, strlen(name)) || fault[strlen(name)] != '=') return OK;
    fault += strlen(name) + 1;
    if (!strcmp(fault, "crash")) abort();
    while (!strcmp(fault, "hang")) pause();
    return last_error = atoi(fault);
}

#define RECORD(...)                                   \
    const int fault = record(__func__, __VA_ARGS__);  \
    if (fault) return fault
#define REFUSE(wrong, status) \
    if (wrong) return last_error = status

static u64 checksum(const void *data, u64 size) {
    u64 sum = 0xcbf29ce484222325;
    for (u64 i = 0; i < size; i++) sum = (sum ^ ((const unsigned char *)data)[i]) * 0x100000001b3;
    return sum;
}

// Handles and addresses repeat from run to run, so that two logs can be compared.
typedef struct {
    char *image, name[256];  // a module's, a function's
    int parameters, sizes[64], shared_limit;
    double seconds;  // an event's
} Object;
static Object objects[1 << 16];
static u64 handles;
static int create(u64 *handle) { return *handle = ++handles % (1 << 16), objects[*handle] = (Object){0}, OK; }

// Devices

static const u64 MEMORY = 80ul << 30;
static int cards(void) { return atoi(setting("STANDIN_CARDS", "1")); }

int NAMED(cuInit, hipInit)(unsigned flags) { RECORD(" %u", flags); return OK; }
int NAMED(cuDeviceGetCount, hipGetDeviceCount)(int *count) { RECORD(""); return *count = cards(), OK; }
int NAMED(cuCtxSynchronize, hipDeviceSynchronize)(void) { RECORD(""); return OK; }

int NAMED(cuCtxEnablePeerAccess, hipDeviceEnablePeerAccess)(NAMED(u64, unsigned) peer, unsigned flags) {
    static int enabled[256];
    RECORD(" %lx %u", (u64)peer, flags);
    REFUSE(enabled[peer % 256]++, PEER_ENABLED);
    return OK;
}

#ifdef HIP
int hipRuntimeGetVersion(int *version) { RECORD(""); return *version = 70051831, OK; }
int hipSetDevice(int device) { RECORD(" %d", device); return OK; }
int hipGetLastError(void) { const int error = last_error; record(__func__, ""); return last_error = OK, error; }

// Fields are placed by their offsets in hipDeviceProp_tR0600.
int hipGetDevicePropertiesR0600(char *card, int device) {
    RECORD(" %d", device);
    memset(card, 0, 1472);
    strcpy(card, "Stand-in Instinct");
    *(u64 *)(card + 288) = MEMORY;
    *(u64 *)(card + 296) = 64 << 10;    // shared memory
    *(int *)(card + 320) = 1024;        // threads
    *(int *)(card + 348) = 2100000;     // kHz
    *(int *)(card + 388) = 304;         // compute units
    *(int *)(card + 584) = 7 + device;  // PCI bus
    strcpy(card + 1160, setting("STANDIN_ARCH", "gfx942:sramecc+:xnack-"));
    return OK;
}
#else
int cuDriverGetVersion(int *version) { RECORD(""); return *version = atoi(setting("STANDIN_VERSION", "13000")), OK; }
int cuDeviceGet(int *device, int ordinal) { RECORD(" %d", ordinal); return *device = ordinal, OK; }
int cuDeviceTotalMem(u64 *bytes, int device) { RECORD(" %d", device); return *bytes = MEMORY, OK; }
int cuDeviceGetName(char *name, int size, int device) { RECORD(" %d", device); return strncpy(name, "Stand-in H100", size), OK; }
int cuDeviceGetUuid(char *uuid, int device) { RECORD(" %d", device); return memset(uuid, 1 + device, 16), OK; }
int cuDevicePrimaryCtxRetain(u64 *context, int device) { RECORD(" %d", device); return *context = 0xc00 + device, OK; }
int cuCtxSetCurrent(u64 context) { RECORD(" %lx", context); return OK; }
int cuCtxResetPersistingL2Cache(void) { RECORD(""); return OK; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    RECORD(" %d %d", attribute, device);
    const int arch = atoi(setting("STANDIN_ARCH", "sm_90") + 3), shared_kib = arch == 90 ? 228 : arch == 80 ? 164 : 100;
    const int values[256] = {[1] = 1024, [13] = 1980000, [16] = 132, [33] = 7 + device, [36] = 2619000, [37] = 5120,
                             [38] = 50 << 20, [75] = arch / 10, [76] = arch % 10, [81] = shared_kib << 10,
                             [97] = (shared_kib - 1) << 10};
    REFUSE(attribute > 255 || (!values[attribute] && attribute != 76), INVALID_VALUE);
    return *value = values[attribute], OK;
}

// The bindings find every other function through this one.
int cuGetProcAddress_v2(const char *name, void **function, int version, u64 flags, int *status) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(self, strcmp(name, "cuGraphInstantiateWithFlags") ? name : "cuGraphInstantiate");
    if (status) *status = !*function;
    return OK;
}
#endif

// Memory

static struct { u64 start, size; } live[1 << 14];
static u64 slots, next_address = 0x200000000000, in_use;

static int is_allocated(u64 start, u64 size) {
    for (u64 i = 0; i < slots; i++)
        if (live[i].start <= start && start + size <= live[i].start + live[i].size) return 1;
    return 0;
}

static int allocate(u64 *pointer, u64 size) {
    REFUSE(!size, INVALID_VALUE);
    REFUSE(in_use + size > MEMORY, OUT_OF_MEMORY);
    const int how = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    REFUSE(mmap((void *)next_address, size, PROT_READ | PROT_WRITE, how, -1, 0) == MAP_FAILED, OUT_OF_MEMORY);
    *pointer = live[slots].start = next_address, live[slots++].size = size;
    next_address += (size + (2 << 20)) >> 20 << 20, in_use += size;
    return OK;
}

static int release(u64 pointer) {
    for (u64 i = 0; i < slots; i++)
        if (live[i].start == pointer)
            return munmap((void *)pointer, live[i].size), in_use -= live[i].size, live[i] = live[--slots], OK;
    return last_error = INVALID_VALUE;
}

int NAMED(cuMemAlloc, hipMalloc)(u64 *pointer, u64 size) { RECORD(" %lu", size); return allocate(pointer, size); }
int NAMED(cuMemFree, hipFree)(u64 pointer) { RECORD(" %lx", pointer); return release(pointer); }
int NAMED(cuMemAllocHost, hipHostMalloc)(u64 *pointer, u64 size) { RECORD(" %lu", size); return allocate(pointer, size); }
int NAMED(cuMemFreeHost, hipHostFree)(u64 pointer) { RECORD(" %lx", pointer); return release(pointer); }

// No kernel would read a large buffer, so only its first bytes cost the host time and memory.
static u64 kept(u64 size) { return size < 64 << 20 ? size : 1 << 20; }

int NAMED(cuMemsetD8Async, hipMemsetD8Async)(u64 to, unsigned char byte, u64 size, u64 stream) {
    RECORD(" %lx %d %lu stream=%lx", to, byte, size, stream);
    REFUSE(!is_allocated(to, size), INVALID_VALUE);
    return memset((void *)to, byte, kept(size)), OK;
}

int NAMED(cuMemcpyDtoDAsync, hipMemcpyDtoDAsync)(u64 to, u64 from, u64 size, u64 stream) {
    RECORD(" %lx %lx %lu stream=%lx", to, from, size, stream);
    REFUSE(!is_allocated(to, size) || !is_allocated(from, size), INVALID_VALUE);
    return memmove((void *)to, (void *)from, kept(size)), OK;
}

int NAMED(cuMemcpyHtoDAsync, hipMemcpyHtoDAsync)(u64 to, const void *from, u64 size, u64 stream) {
    RECORD(" %lx data=%lx %lu stream=%lx", to, checksum(from, size < 4096 ? size : 4096), size, stream);
    REFUSE(!is_allocated(to, size), INVALID_VALUE);
    return memcpy((void *)to, from, kept(size)), OK;
}

int NAMED(cuMemcpyDtoHAsync, hipMemcpyDtoHAsync)(void *to, u64 from, u64 size, u64 stream) {
    RECORD(" %lx %lu stream=%lx", from, size, stream);
    REFUSE(!is_allocated(from, size), INVALID_VALUE);
    return memcpy(to, (void *)from, size), OK;
}

// Streams, events and graphs

static double now(void) {
    struct timespec time;
    return clock_gettime(CLOCK_MONOTONIC, &time), time.tv_sec + time.tv_nsec / 1e9;
}

int NAMED(cuStreamCreate, hipStreamCreateWithFlags)(u64 *stream, unsigned flags) { RECORD(" %u", flags); return create(stream); }
int NAMED(cuStreamSynchronize, hipStreamSynchronize)(u64 stream) { RECORD(" stream=%lx", stream); return OK; }
int NAMED(cuEventCreate, hipEventCreateWithFlags)(u64 *event, unsigned flags) { RECORD(" %u", flags); return create(event); }
int NAMED(cuStreamBeginCapture, hipStreamBeginCapture)(u64 stream, int mode) { RECORD(" stream=%lx %d", stream, mode); return OK; }
int NAMED(cuStreamEndCapture, hipStreamEndCapture)(u64 stream, u64 *graph) { RECORD(" stream=%lx", stream); return create(graph); }
int NAMED(cuGraphLaunch, hipGraphLaunch)(u64 executable, u64 stream) { RECORD(" %lx stream=%lx", executable, stream); return OK; }
int NAMED(cuGraphDestroy, hipGraphDestroy)(u64 graph) { RECORD(" %lx", graph); return OK; }
int NAMED(cuGraphExecDestroy, hipGraphExecDestroy)(u64 executable) { RECORD(" %lx", executable); return OK; }

int NAMED(cuGraphInstantiate, hipGraphInstantiateWithFlags)(u64 *executable, u64 graph, u64 flags) {
    RECORD(" %lx %lu", graph, flags);
    return create(executable);
}

int NAMED(cuEventRecord, hipEventRecord)(u64 event, u64 stream) {
    RECORD(" %lx stream=%lx", event, stream);
    return objects[event].seconds = now(), OK;
}

int NAMED(cuEventElapsedTime, hipEventElapsedTime)(float *milliseconds, u64 start, u64 stop) {
    RECORD(" %lx %lx", start, stop);
    return *milliseconds = 1e3 * (objects[stop].seconds - objects[start].seconds), OK;
}

// Modules and launches

#define HEADER(image) ((const Elf64_Ehdr *)(image))
#define SECTIONS(image) ((const Elf64_Shdr *)((image) + HEADER(image)->e_shoff))

static const Elf64_Shdr *section(const char *image, const char *prefix, const char *name) {
    for (const Elf64_Shdr *each = SECTIONS(image); each < SECTIONS(image) + HEADER(image)->e_shnum; each++) {
        const char *title = image + SECTIONS(image)[HEADER(image)->e_shstrndx].sh_offset + each->sh_name;
        if (!strncmp(title, prefix, strlen(prefix)) && !strcmp(title + strlen(prefix), name)) return each;
    }
    return NULL;
}

int NAMED(cuModuleLoadData, hipModuleLoadData)(u64 *module, const char *image) {
    const int is_elf = !memcmp(image, ELFMAG, SELFMAG);
    const u64 size = is_elf ? HEADER(image)->e_shoff + HEADER(image)->e_shnum * sizeof(Elf64_Shdr) : strlen(image) + 1;
    RECORD(" code=%lx", checksum(image, size));
    REFUSE(!is_elf, INVALID_IMAGE);  // there is no compiler here for PTX
    return create(module), objects[*module].image = memcpy(malloc(size), image, size), OK;
}

int NAMED(cuModuleUnload, hipModuleUnload)(u64 module) {
    RECORD(" %lx", module);
    return free(objects[module].image), objects[module].image = NULL, OK;
}

#ifdef HIP
// The kernel's entry in the metadata, whose keys are sorted: from its .args to its .name, each argument has a .size
// and then a .value_kind. MessagePack puts 0xa0 + length before a short text, and 0xcc or 0xcd before a large number.
static int read_parameters(Object *kernel, const char *image) {
    const Elf64_Shdr *note = section(image, ".note", "");
    const unsigned char *at = (const unsigned char *)image + note->sh_offset, *end = at + note->sh_size;
    for (int size = 0; at < end; at++) {
        const unsigned char *value = at + 1 + (*at & 31);
#define IS(key) (*at == 0xa0 + strlen(key) && !memcmp(at + 1, key, strlen(key)))
        if (IS(".size")) size = *value == 0xcd ? value[1] << 8 | value[2] : *value == 0xcc ? value[1] : *value;
        if (IS(".value_kind") && memcmp(value + 1, "hidden", 6)) kernel->sizes[kernel->parameters++] = size;
        if (IS(".name") && (*value & 31) == strlen(kernel->name) && !memcmp(value + 1, kernel->name, *value & 31)) return OK;
        if (IS(".wavefront_size")) kernel->parameters = 0;
    }
    return last_error = NOT_FOUND;
}
#else
// Records of a format, a kind and two bytes. Format 4 has that many bytes more; kind 0x17 is a parameter.
static int read_parameters(Object *kernel, const char *image) {
    const Elf64_Shdr *info = section(image, ".nv.info.", kernel->name);
    REFUSE(!info, NOT_FOUND);
    const unsigned char *at = (const unsigned char *)image + info->sh_offset, *end = at + info->sh_size;
    for (; at < end; at += 4 + (at[0] == 4 ? *(uint16_t *)(at + 2) : 0))
        if (at[0] == 4 && at[1] == 0x17) kernel->sizes[*(uint16_t *)(at + 8)] = *(uint32_t *)(at + 12) >> 18, kernel->parameters++;
    return OK;
}

int cuFuncGetParamInfo(u64 function, u64 index, u64 *offset, u64 *size) {
    RECORD(" %s %lu", objects[function].name, index);
    REFUSE(index >= objects[function].parameters, INVALID_VALUE);
    return *size = objects[function].sizes[index], OK;
}

int cuFuncSetAttribute(u64 function, int attribute, int value) {
    RECORD(" %s %d %d", objects[function].name, attribute, value);
    if (attribute == 8) objects[function].shared_limit = value;
    return OK;
}

// With the limits that NVIDIA documents for plain, uninterleaved tensors.
int cuTensorMapEncodeTiled(void *map, int type, unsigned rank, u64 base, const u64 *extents, const u64 *strides,
                           const unsigned *box, const unsigned *steps, int interleave, int swizzle, int l2, int fill) {
    RECORD(" type=%d %lx extents=%lu,%lu stride=%lu box=%u,%u swizzle=%d", type, base, extents[0], extents[rank - 1],
           strides[0], box[0], box[rank - 1], swizzle);
    const int row_bytes = box[0] * (int[]){1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4}[type];
    REFUSE(!rank || rank > 5 || base % 16 || !is_allocated(base, 1), INVALID_VALUE);
    REFUSE(row_bytes % 16 || (swizzle && row_bytes > 16 << swizzle), INVALID_VALUE);
    for (unsigned i = 0; i < rank; i++)
        REFUSE(!extents[i] || !box[i] || box[i] > 256 || !steps[i] || steps[i] > 8 || (i && strides[i - 1] % 16), INVALID_VALUE);
    return memset(map, 0x7e, 128), memcpy(map, &base, sizeof base), OK;
}
#endif

int NAMED(cuModuleGetFunction, hipModuleGetFunction)(u64 *function, u64 module, const char *name) {
    RECORD(" %lx %s", module, name);
    REFUSE(!objects[module].image, INVALID_HANDLE);
    create(function), snprintf(objects[*function].name, 256, "%s", name);
    objects[*function].shared_limit = NAMED(48, 64) << 10;
    return read_parameters(objects + *function, objects[module].image);
}

int NAMED(cuLaunchKernel, hipModuleLaunchKernel)(u64 function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                                                 unsigned bz, unsigned shared, u64 stream, unsigned char **values, u64 extra) {
    const Object *kernel = objects + function;
    char text[1 << 14], *end = text;
    for (int i = 0; i < kernel->parameters; i++) {
        *end++ = ' ';
        for (int k = 0; k < 2 * kernel->sizes[i]; k++) *end++ = "0123456789abcdef"[values[i][k / 2] >> (k % 2 ? 0 : 4) & 15];
    }
    *end = 0;
    RECORD(" %s %u,%u,%u %u,%u,%u shared=%u stream=%lx%s", kernel->name, gx, gy, gz, bx, by, bz, shared, stream, text);
    REFUSE(extra || !gx || !bx || bx * by * bz > 1024 || shared > kernel->shared_limit, INVALID_VALUE);
    return OK;
}
