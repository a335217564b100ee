/* AMD's intrinsics for a kernel that was compiled for the host, with a thread for each lane.
 *
 * The matrix layouts are written out from AMD's ISA guides, apart from the compiler's tables.
 */
#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_THREADS = 1024, SLOT = 160 };
enum family { MFMA, WMMA_GFX11, WMMA_GFX12 };
enum type { F16, BF16, F32, XF32, I8, FP8, BF8, OCP_FP8, OCP_BF8, FP4 };

static __thread int thread;
static int block, wave_size;
static pthread_barrier_t whole_block, waves[MOST_THREADS / 32];
static unsigned char slots[MOST_THREADS][SLOT];
static void (*kernel)(void **);
static void **arguments;
int faults;

int emulated_thread(void) { return thread; }
int emulated_block(void) { return block; }
void emulated_barrier(void) { pthread_barrier_wait(&whole_block); }
void emulated_wave_barrier(void) { pthread_barrier_wait(&waves[thread / wave_size]); }

/* Shows some bytes to the wave, until its next barrier. Gives lane 0's slot. */
static unsigned char (*show(const void *data, int size))[SLOT] {
  memcpy(slots[thread], data, size);
  emulated_wave_barrier();
  return &slots[thread - thread % wave_size];
}

int emulated_permute(int address, int value) {
  int theirs;
  memcpy(&theirs, show(&value, 4)[address / 4 % wave_size], 4);
  emulated_wave_barrier();
  return theirs;
}

uint64_t emulated_ballot(int value) {
  unsigned char(*lanes)[SLOT] = show(&value, 4);
  uint64_t mask = 0;
  for (int lane = 0; lane < wave_size; lane++) mask |= (uint64_t)(lanes[lane][0] & 1) << lane;
  emulated_wave_barrier();
  return mask;
}

/* LLVM calls this to round to bf16 on the host. The result is the low half of a float's register. */
float __truncsfbf2(float x) {
  uint32_t bits;
  memcpy(&bits, &x, 4);
  bits = isnan(x) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  memcpy(&x, &bits, 4);
  return x;
}

float emulated_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

/* Out of range, a load gives zeros and a store is dropped. Chips differ on one that is partly so. */
void emulated_buffer(char *base, int64_t size, uint32_t offset, void *data, int bytes, int stores) {
  int inside = offset + (int64_t)bytes <= size;
  faults += (offset < size && !inside) || (inside && offset % bytes);
  if (inside) memcpy(stores ? base + offset : data, stores ? data : base + offset, bytes);
  else if (!stores) memset(data, 0, bytes);
}

/* The lanes' 16 bytes land side by side, from the address that the first lane gives. */
void emulated_direct_load(char *base, int64_t size, uint32_t offset, char *tile) {
  faults += memcmp(show(&tile, sizeof tile)[0], &tile, sizeof tile) != 0;
  emulated_wave_barrier();
  emulated_buffer(base, size, offset, tile + 16 * (thread % wave_size), 16, 0);
}

/* Of 16 lanes, lane i gets element i % 4 of what the lanes i / 4, i / 4 + 4 and so on have read. */
uint64_t emulated_transposed_load(const void *address) {
  unsigned char(*lanes)[SLOT] = show(address, 8) + thread % wave_size / 16 * 16;
  uint64_t column;
  for (int row = 0; row < 4; row++) memcpy((char *)&column + 2 * row, lanes[4 * row + thread % 16 / 4] + 2 * (thread % 4), 2);
  emulated_wave_barrier();
  return column;
}

static double small_float(int bits, int exponents, int fractions, int bias) {
  int exponent = bits >> fractions & ((1 << exponents) - 1), fraction = bits & ((1 << fractions) - 1);
  double size = ldexp(fraction + (exponent ? 1 << fractions : 0), (exponent ? exponent : 1) - bias - fractions);
  return bits >> (exponents + fractions) ? -size : size;
}

static double element(const unsigned char *held, enum type type, int e) {
  uint32_t bits = 0;
  float wide;
  switch (type) {
  case I8: return (int8_t)held[e];
  case FP8: return held[e] == 0x80 ? NAN : small_float(held[e], 4, 3, 8);
  case BF8: return held[e] == 0x80 ? NAN : small_float(held[e], 5, 2, 16);
  case OCP_FP8: return (held[e] & 0x7F) == 0x7F ? NAN : small_float(held[e], 4, 3, 7);
  case OCP_BF8: return (held[e] & 0x7C) == 0x7C ? NAN : small_float(held[e], 5, 2, 15);
  case FP4: return small_float(held[e / 2] >> 4 * (e % 2) & 15, 2, 1, 1);
  case F16:
    memcpy(&bits, held + 2 * e, 2);
    return (bits & 0x7C00) == 0x7C00 ? NAN : small_float(bits, 5, 10, 15);
  case BF16: memcpy((char *)&bits + 2, held + 2 * e, 2); break;
  default: memcpy(&bits, held + 4 * e, 4); bits &= type == XF32 ? ~0x1FFFu : ~0u;
  }
  memcpy(&wide, &bits, 4);
  return wide;
}

/* Entry k of row i of A, or of column i of B: they have the same layout. */
static double operand(unsigned char (*lanes)[SLOT], int side, enum family family, enum type type, int depth, int i, int k) {
  int lane = i, e = k;
  if (family == MFMA) lane += 16 * (k / (depth / 4)), e = k % (depth / 4);
  else if (family == WMMA_GFX12 && type >= I8) lane += 16 * (k / 8), e = k % 8;
  else if (family == WMMA_GFX12) lane += 16 * (k / 4 % 2), e = k / 8 * 4 + k % 4;
  else faults += memcmp(lanes[lane] + side, lanes[lane + 16] + side, type == I8 ? 16 : 32) != 0;
  double scale = type == FP4 ? ldexp(1, lanes[lane][64 + side / 8] - 127) : 1;
  return element(lanes[lane] + side, type, e) * scale;
}

/* `both` has this lane's A at byte 0 and its B at byte 32, and their scales at 64 and 68. `sums` is C, and becomes D. */
void emulated_product(enum family family, enum type type, int depth, const void *both, void *sums) {
  unsigned char(*lanes)[SLOT] = show(both, 72);
  int lane = thread % wave_size, column = lane % 16;
  for (int e = 0; e < (family == MFMA ? 4 : 8); e++) {
    int row = family == MFMA ? 4 * (lane / 16) + e : family == WMMA_GFX11 ? 2 * e + lane / 16 : 8 * (lane / 16) + e;
    double sum = 0;
    for (int k = 0; k < depth; k++)
      sum += operand(lanes, 0, family, type, depth, row, k) * operand(lanes, 32, family, type, depth, column, k);
    if (type == I8) ((int32_t *)sums)[e] += sum;
    else ((float *)sums)[e] += sum;
  }
  emulated_wave_barrier();
}

static void *lane(void *number) {
  thread = (intptr_t)number;
  kernel(arguments);
  return NULL;
}

void launch(void (*entry)(void **), void **pointers, int blocks, int threads, int lanes) {
  pthread_t running[MOST_THREADS];
  pthread_attr_t small;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, 1 << 18);
  kernel = entry, arguments = pointers, wave_size = lanes;
  pthread_barrier_init(&whole_block, NULL, threads);
  for (int wave = 0; wave < threads / lanes; wave++) pthread_barrier_init(&waves[wave], NULL, lanes);
  for (block = 0; block < blocks; block++) {
    for (intptr_t i = 0; i < threads; i++)
      if (pthread_create(&running[i], &small, lane, (void *)i)) abort();
    for (int i = 0; i < threads; i++) pthread_join(running[i], NULL);
  }
}
