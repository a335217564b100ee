/* A stand-in for libamdhip64 with two cards. Device memory is host memory, and a callback runs kernels.
 *
 * It refuses what the documentation of HIP says that HIP refuses.
 */
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_IMAGE = 200, NOT_FOUND = 500, CAPTURING = 900 };
enum { MOST = 256 };

typedef struct { const unsigned char *image; } function;
typedef struct { function *kernel; unsigned blocks, threads; void *values[128]; } launch;
typedef struct { int count; launch launches[MOST]; } graph;
typedef struct { graph *capturing; } stream;

char arch[256] = "gfx90a:sramecc+:xnack-", first_arch[256];
int cards = 2, device, capture_mode, live_objects, launches, replays, failure;
size_t memory_left = 1 << 30;
int (*address_count)(const void *image);
int (*parameter_count)(const void *image);
int (*run_kernel)(const void *image, void **parameters, unsigned blocks, unsigned threads);
static struct { char *start; size_t size; } allocations[MOST];

static int made(void *handle, size_t size) { *(void **)handle = calloc(1, size), live_objects++; return OK; }
static int gone(void *object) { free(object), live_objects--; return OK; }

static int on_device(const void *address, size_t size) {
  for (int i = 0; i < MOST; i++)
    if ((char *)address >= allocations[i].start && (char *)address + size <= allocations[i].start + allocations[i].size) return 1;
  return 0;
}

const char *hipGetErrorString(int status) { return status == OUT_OF_MEMORY ? "out of memory" : status == 700 ? "an illegal memory access was encountered" : "refused"; }
int hipGetDeviceCount(int *count) { return (*count = cards) ? OK : NO_DEVICE; }
int hipGetDevice(int *ordinal) { *ordinal = device; return OK; }
int hipSetDevice(int ordinal) { return ordinal < cards ? (device = ordinal, OK) : INVALID_VALUE; }

int hipGetDevicePropertiesR0600(char *facts, int ordinal) {
  memset(facts, 0, 1472);
  sprintf(facts, "Stand-in %d", ordinal);
  int *words = (int *)facts;
  words[348 / 4] = 1700000, words[388 / 4] = 110, words[608 / 4] = 1600000, words[612 / 4] = 4096, words[616 / 4] = 1 << 12;
  strcpy(facts + 1160, !ordinal && *first_arch ? first_arch : arch);
  return OK;
}

int hipThreadExchangeStreamCaptureMode(int *mode) { int old = capture_mode; capture_mode = *mode, *mode = old; return OK; }

int hipMalloc(void **address, size_t size) {
  if (size > memory_left) return OUT_OF_MEMORY;
  int i = 0;
  while (allocations[i].start) i++;
  *address = allocations[i].start = memset(aligned_alloc(256, (size + 255) / 256 * 256), 255, size);
  allocations[i].size = size, live_objects++;
  return OK;
}

int hipFree(void *address) {
  for (int i = 0; i < MOST; i++)
    if (allocations[i].start == address) return allocations[i].start = NULL, allocations[i].size = 0, gone(address);
  return INVALID_VALUE;
}

static int copy(void *to, const void *from, size_t size, int to_device, int from_device) {
  if (on_device(to, size) != to_device || on_device(from, size) != from_device) return INVALID_VALUE;
  return memcpy(to, from, size), OK;
}
int hipPointerGetAttribute(int *card, int attribute, void *address) { return hipGetDevice(card); }

typedef struct { size_t x, y; int memory_type; void *host; char *device; void *array; size_t pitch; } rows_end;
typedef struct { rows_end from, to; size_t bytes, rows; } rows_copy;
int hipMemcpyParam2DAsync(rows_copy *c, stream *s) {
  for (size_t row = 0; row < c->rows; row++)
    if (copy(c->to.device + row * c->to.pitch, c->from.device + row * c->from.pitch, c->bytes, 1, 1)) return INVALID_VALUE;
  return OK;
}
int hipMemcpyHtoDAsync(void *to, void *from, size_t size, stream *s) { return copy(to, from, size, 1, 0); }
int hipMemcpyDtoHAsync(void *to, void *from, size_t size, stream *s) { return copy(to, from, size, 0, 1); }
int hipMemcpyDtoDAsync(void *to, void *from, size_t size, stream *s) { return copy(to, from, size, 1, 1); }

int hipStreamCreateWithFlags(stream **s, unsigned flags) { return flags > 1 ? INVALID_VALUE : made(s, sizeof(stream)); }
int hipStreamDestroy(stream *s) { return gone(s); }
int hipStreamSynchronize(stream *s) { return s && s->capturing ? CAPTURING : failure; }

/* As ROCm's loader does: the size comes from the section headers, and symbols from .symtab. */
int hipModuleLoadData(unsigned char **module, const void *image) {
  const Elf64_Ehdr *header = image;
  int chip = header->e_flags & 0xFF, wanted = !strncmp(arch, "gfx90a", 6) ? 0x3F : !strncmp(arch, "gfx942", 6) ? 0x4C : !strncmp(arch, "gfx1100", 7) ? 0x41 : chip;
  if (memcmp(image, ELFMAG, SELFMAG) || header->e_type != ET_DYN || header->e_machine != 224 || chip != wanted) return INVALID_IMAGE;
  size_t size = header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr);
  made(module, size);
  return memcpy(*module, image, size), OK;
}
int hipModuleUnload(unsigned char *module) { return gone(module); }

int hipModuleGetFunction(function **found, unsigned char *module, const char *name) {
  const Elf64_Ehdr *header = (void *)module;
  const Elf64_Shdr *sections = (void *)(module + header->e_shoff);
  char descriptor[160];
  snprintf(descriptor, sizeof descriptor, "%s.kd", name);
  for (int i = 0; i < header->e_shnum; i++)
    for (size_t at = 0; sections[i].sh_type == SHT_SYMTAB && at < sections[i].sh_size; at += sizeof(Elf64_Sym)) {
      const Elf64_Sym *symbol = (void *)(module + sections[i].sh_offset + at);
      if (!strcmp((char *)module + sections[sections[i].sh_link].sh_offset + symbol->st_name, descriptor))
        return *found = calloc(1, sizeof(function)), (*found)->image = module, OK;
    }
  return NOT_FOUND;
}

static int run(launch *l) {
  void *parameters[128];
  for (int i = 0; i < 128; i++) parameters[i] = &l->values[i];
  launches++;
  return run_kernel(l->kernel->image, parameters, l->blocks, l->threads) ? INVALID_VALUE : OK;
}

int hipModuleLaunchKernel(function *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared, stream *s, void **parameters, void **extra) {
  if (!gx || gy * gz * by * bz != 1 || bx > 1024 || shared || !parameters || extra) return INVALID_VALUE;
  launch l = {kernel, gx, bx};
  for (int i = 0; i < parameter_count(kernel->image); i++) l.values[i] = *(void **)parameters[i];
  for (int i = 0; i < address_count(kernel->image); i++) /* The parameters after these are sizes. */
    if (!on_device(l.values[i], 0)) return INVALID_VALUE;
  if (!s || !s->capturing) return run(&l);
  return s->capturing->launches[s->capturing->count++] = l, OK;
}

int hipStreamIsCapturing(stream *s, int *status) { *status = s && s->capturing; return OK; }
int hipStreamBeginCapture(stream *s, int mode) { return !s || s->capturing || mode > 2 ? INVALID_VALUE : made(&s->capturing, sizeof(graph)); }
int hipStreamEndCapture(stream *s, graph **g) { *g = s->capturing, s->capturing = NULL; return *g ? OK : INVALID_VALUE; }
int hipGraphInstantiateWithFlags(graph **replay, graph *g, unsigned long long flags) { made(replay, sizeof(graph)); return **replay = *g, OK; }
int hipGraphDestroy(graph *g) { return gone(g); }
int hipGraphExecDestroy(graph *g) { return gone(g); }

int hipGraphLaunch(graph *g, stream *s) {
  replays++;
  for (int i = 0; i < g->count; i++)
    if (run(&g->launches[i])) return INVALID_VALUE;
  return OK;
}

/* Each launch takes a quarter of a millisecond. */
int hipEventCreateWithFlags(int **event, unsigned flags) { return made(event, sizeof(int)); }
int hipEventDestroy(int *event) { return gone(event); }
int hipEventRecord(int *event, stream *s) { *event = launches; return OK; }
int hipEventSynchronize(int *event) { return failure; }
int hipEventElapsedTime(float *milliseconds, int *start, int *end) { *milliseconds = 0.25f * (*end - *start); return OK; }
