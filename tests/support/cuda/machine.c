/* Runs decoded PTX on the processor, as the PTX ISA manual defines it, and refuses what that leaves undefined.
 *
 * Each thread runs alone until it meets a barrier or a warp's instruction, so a missing barrier cannot pass by luck.
 * Asynchronous copies arrive as late as they may. Every access is checked for bounds, alignment and races.
 */
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t Word;

/* decoding.py reads these names. */
enum Op {
    MOV, PACK, UNPACK, ADD, ADDC, SUB, SUBC, MUL, MAD, MADC, FMA, DIV, REM, RCP, SQRT, EX2, NEG, ABS, MIN, MAX, COPYSIGN,
    AND, OR, XOR, NOT, SHL, SHR, SHF, BFE, BFI, PRMT, CLZ, POPC, SETP, SELP, CVT, LD, ST, ATOM, BRA, CP, COMMIT, WAIT,
    RET, BAR, MEET, SHFL, LDMATRIX, MMA
};
enum Mode {
    PLAIN, HI, WIDE, L, R, NAN_, EQ, NE, LT, LE, GT, GE, EQU, NEU, LTU, LEU, GTU, GEU, NUM, RNI, RZI, RMI, RPI,
    GLOBAL, SHARED, LOCAL, TRANS
};
enum Kind { UNSIGNED, SIGNED, FLOAT, BFLOAT };

/* An operand is a register's number, or the complement of a constant's. Registers 0 and 1 are %tid.x and %ctaid.x. */
typedef struct { int32_t op, mode, kind, bits, from_kind, from_bits, count, guard, negated, a[15]; } Instruction;
typedef struct { Word to, from; int size, batch; } Copy;
enum { MAX_COPIES = 256 };
typedef struct { Word *r; uint8_t *local; int pc, carry, batch, copies; Copy copy[MAX_COPIES]; } Thread;
/* Who last wrote and read a byte of shared memory, after which barrier of the block and which of the warp. */
typedef struct { int16_t thread, several; int32_t block_time, warp_time; } Touch;
typedef struct { Touch wrote, read; int awaited; } Shadow;

typedef struct {
    Instruction *code;
    Word *constants, *allocations; /* The start and the end of each, in order. */
    int64_t allocation_count, host_offset, registers, shared_bytes, local_bytes, blocks, threads;
    int64_t failed_at, bank_conflicts;
    const char *fault;
} Launch;

static Launch *launch;
static Thread *threads;
static uint8_t *shared;
static Shadow *shadows;
static int block_time, warp_time[32];
static jmp_buf escape;
static float halves[65536];

static void fail(Thread *t, const char *fault) {
    launch->fault = fault, launch->failed_at = t->pc;
    longjmp(escape, 1);
}

/* Numbers */

static inline Word low(Word x, int bits) { return bits >= 64 ? x : x & ((1ull << bits) - 1); }
static inline Word extend(Word x, int kind, int bits) {
    return kind == SIGNED ? (Word)((int64_t)(x << (64 - bits)) >> (64 - bits)) : low(x, bits);
}
static inline double number(Word x, int kind, int bits) {
    union { Word w; double d; } wide = {x};
    union { uint32_t w; float f; } single = {kind == BFLOAT ? x << 16 : x};
    return bits == 64 ? wide.d : bits == 16 && kind == FLOAT ? halves[x & 0xFFFF] : single.f;
}
static inline Word rounded(double x, int kind, int bits) {
    union { double d; Word w; } wide = {x};
    union { float f; uint32_t w; } single = {x};
    if (bits > 16) return bits == 64 ? wide.w : single.w;
    if (isnan(x)) return 0x7FFF;
    int fraction = kind == BFLOAT ? 7 : 10, least = kind == BFLOAT ? -126 : -14;
    int exponent = fmax(least, fmin(logb(x), 200));
    double code = ldexp(exponent - least, fraction) + nearbyint(ldexp(fabs(x), fraction - exponent));
    return (Word)fmin(code, 0x7FFF >> fraction << fraction) | (wide.w >> 63) << 15;
}

static int compare(int mode, int less, int equal, int unordered) {
    if (mode == NUM || mode == NAN_) return unordered == (mode == NAN_);
    if (unordered) return mode >= EQU;
    int results[] = {equal, !equal, less, less || equal, !less && !equal, !less};
    return results[(mode - EQ) % 6];
}

static Word convert(const Instruction *i, Word x) {
    if (i->from_kind < FLOAT) {
        x = extend(x, i->from_kind, i->from_bits);
        if (i->kind < FLOAT) return extend(x, i->kind, i->bits);
        if (i->bits == 32) return rounded(i->from_kind == SIGNED ? (float)(int64_t)x : (float)x, FLOAT, 32);
        return rounded(i->from_kind == SIGNED ? (double)(int64_t)x : (double)x, i->kind, i->bits);
    }
    double v = number(x, i->from_kind, i->from_bits);
    v = i->mode == RNI ? nearbyint(v) : i->mode == RZI ? trunc(v) : i->mode == RMI ? floor(v) : i->mode == RPI ? ceil(v) : v;
    if (i->kind >= FLOAT) return rounded(v, i->kind, i->bits);
    if (isnan(v)) return i->from_bits == 64 || i->bits == 64 ? 1ull << (i->bits - 1) : 0;
    int size = i->bits - (i->kind == SIGNED);
    if (v >= ldexp(1, size)) return low(~0ull, size);
    return i->kind == SIGNED ? (Word)(int64_t)fmax(v, -ldexp(1, size)) : (Word)fmax(v, 0);
}

static inline Word on_floats(Thread *t, const Instruction *i, Word x, Word y, Word z) {
    int kind = i->kind, bits = i->bits;
    double a = number(x, kind, bits), b = number(y, kind, bits), c = number(z, kind, bits), v = 0;
    Word sign = 1ull << (bits - 1);
    switch (i->op) {
    case ADD: v = a + b; break;
    case SUB: v = a - b; break;
    case MUL: v = a * b; break;
    case FMA: v = bits == 32 ? fmaf(a, b, c) : fma(a, b, c); break;
    case DIV: v = a / b; break;
    case RCP: v = 1 / a; break;
    case SQRT: v = sqrt(a); break;
    case EX2: v = a < -126 ? 0 : exp2(a); break;
    case NEG: return x ^ sign;
    case ABS: return x & ~sign;
    case COPYSIGN: return (x & sign) | (y & ~sign);
    case MIN: case MAX:
        if (isnan(a) || isnan(b)) return i->mode == NAN_ ? rounded(NAN, kind, bits) : isnan(a) ? y : x;
        return (a == b ? (x & sign) != 0 : a < b) == (i->op == MIN) ? x : y;
    case SETP: return compare(i->mode, a < b, a == b, isnan(a) || isnan(b));
    default: fail(t, "not an instruction for floats");
    }
    return rounded(v, kind, bits);
}

static inline Word on_integers(Thread *t, const Instruction *i, Word x, Word y, Word z, Word w) {
    int bits = i->bits, is_signed = i->kind == SIGNED;
    Word a = extend(x, i->kind, bits), b = extend(y, i->kind, bits), v;
    int less = is_signed ? (int64_t)a < (int64_t)b : a < b;
    unsigned __int128 wide;
    switch (i->op) {
    case MUL: case MAD: case MADC:
        wide = is_signed ? (unsigned __int128)((__int128)(int64_t)a * (int64_t)b) : (unsigned __int128)a * b;
        v = i->mode == HI ? wide >> bits : wide;
        if (i->op == MUL) return v;
        if (i->mode == WIDE) return v + z;
        a = v, b = z; /* fall through */
    case ADD: case ADDC:
        wide = (unsigned __int128)low(a, bits) + low(b, bits) + (i->op == ADDC || i->op == MADC ? t->carry : 0);
        if (i->count) t->carry = wide >> bits & 1;
        return wide;
    case SUB: case SUBC:
        wide = (unsigned __int128)low(a, bits) - low(b, bits) - (i->op == SUBC ? t->carry : 0);
        if (i->count) t->carry = wide >> bits & 1;
        return wide;
    case DIV: case REM:
        if (!b) return 0xBADBADBADBADBAD; /* Unspecified, and no trap. */
        if (!is_signed) return i->op == DIV ? a / b : a % b;
        return i->op == DIV ? (__int128)(int64_t)a / (int64_t)b : (__int128)(int64_t)a % (int64_t)b;
    case NEG: return -a;
    case ABS: return (int64_t)a < 0 ? -a : a;
    case MIN: return less ? a : b;
    case MAX: return less ? b : a;
    case AND: return a & b;
    case OR: return a | b;
    case XOR: return a ^ b;
    case NOT: return ~a;
    case SHL: return (uint32_t)y >= 64 ? 0 : a << (uint32_t)y;
    case SHR:
        if ((uint32_t)y >= 64) return is_signed ? (int64_t)a >> 63 : 0;
        return is_signed ? (Word)((int64_t)a >> (uint32_t)y) : a >> (uint32_t)y;
    case SHF:
        z = i->count ? ((uint32_t)z > 32 ? 32 : (uint32_t)z) : z & 31;
        return i->mode == L ? (b << 32 | a) << z >> 32 : (b << 32 | a) >> z;
    case BFE: return z & 255 ? extend(is_signed ? (Word)((int64_t)a >> (y & 255)) : a >> (y & 255), i->kind, z & 255) : 0;
    case BFI: v = low(~0ull, w & 255) << (z & 255); return (b & ~v) | (a << (z & 255) & v);
    case PRMT:
        v = 0;
        for (int n = 0; n < 4; n++) {
            Word choice = z >> 4 * n, byte = (b << 32 | a) >> 8 * (choice & 7) & 255;
            v |= (choice & 8 ? (byte >> 7) * 255 : byte) << 8 * n;
        }
        return v;
    case CLZ: return a ? __builtin_clzll(a) - (64 - bits) : bits;
    case POPC: return __builtin_popcountll(a);
    case SETP: return compare(i->mode, less, a == b, 0);
    default: fail(t, "not an instruction for integers"); return 0;
    }
}

/* Memory */

static inline int is_unordered(Touch *earlier, int thread) {
    if (earlier->block_time != block_time) return 0;
    if (earlier->several == 2 || earlier->thread / 32 != thread / 32) return 1;
    return earlier->warp_time == warp_time[thread / 32] && (earlier->several || earlier->thread != thread);
}

static uint8_t *touch(Thread *t, int space, Word address, int size, int writes) {
    if (address % size) fail(t, "a misaligned address");
    if (space == GLOBAL) {
        int64_t first = 0, end = launch->allocation_count;
        while (end - first > 1) *(launch->allocations[2 * ((first + end) / 2)] <= address ? &first : &end) = (first + end) / 2;
        Word *range = launch->allocations + 2 * first;
        if (address < range[0] || address >= range[1] || size > (int64_t)(range[1] - address)) fail(t, "an address outside every allocation");
        return (uint8_t *)(address - launch->host_offset);
    }
    if (space == LOCAL) {
        if (address > launch->local_bytes || address + size > launch->local_bytes) fail(t, "an address outside local memory");
        return t->local + address;
    }
    address = (uint32_t)address;
    if (address + size > launch->shared_bytes) fail(t, "an address outside shared memory");
    int thread = t - threads;
    for (Shadow *s = shadows + address; s < shadows + address + size; s++) {
        if (s->awaited) fail(t, "shared memory that a copy has yet to fill");
        if (is_unordered(&s->wrote, thread) || (writes && is_unordered(&s->read, thread))) fail(t, "a race in shared memory");
        Touch now = {thread, 0, block_time, warp_time[thread / 32]};
        if (!writes && is_unordered(&s->read, thread)) now.several = s->read.several == 2 || s->read.thread / 32 != thread / 32 ? 2 : 1;
        *(writes ? &s->wrote : &s->read) = now;
    }
    return shared + address;
}

static void await_copies(Thread *t, int unfinished) {
    int kept = 0;
    for (Copy *c = t->copy; c < t->copy + t->copies; c++) {
        if (c->batch >= t->batch - unfinished) { t->copy[kept++] = *c; continue; }
        for (int n = 0; n < 16; n++) shadows[c->to + n].awaited = 0;
        memcpy(memset(touch(t, SHARED, c->to, 16, 1), 0, 16), (void *)c->from, c->size);
    }
    t->copies = kept;
}

/* One thread, up to the next instruction that involves others */

#define OF(t, n) (i->a[n] < 0 ? launch->constants[~i->a[n]] : (t)->r[i->a[n]])
#define V(n) OF(t, n)
#define D(n) t->r[i->a[n]]

static void advance(Thread *t) {
    for (;; t->pc++) {
        const Instruction *i = launch->code + t->pc;
        if (i->guard && (int)(t->r[i->guard] & 1) == i->negated) continue;
        int size = i->bits / 8;
        uint8_t *place;
        Word v = 0;
        switch (i->op) {
        case RET: case BAR: case MEET: case SHFL: case LDMATRIX: case MMA: return;
        case BRA: t->pc = i->count - 1; break;
        case MOV: D(0) = V(1); break;
        case SELP: D(0) = V(3) & 1 ? V(1) : V(2); break;
        case CVT: D(0) = convert(i, V(1)); break;
        case PACK:
            for (int n = 0, width = i->bits / i->count; n < i->count; n++) v |= low(V(1 + n), width) << n * width;
            D(0) = v;
            break;
        case UNPACK:
            v = V(i->count);
            for (int n = 0; n < i->count; n++) D(n) = v >> n * (i->bits / i->count);
            break;
        case LD: /* The operands are the address, its offset and the values. */
            place = touch(t, i->mode, V(0) + V(1), size * i->count, 0);
            for (int n = 0; n < i->count; n++) memcpy(&v, place + n * size, size), D(2 + n) = extend(v, i->kind, i->bits);
            break;
        case ST:
            place = touch(t, i->mode, V(0) + V(1), size * i->count, 1);
            for (int n = 0; n < i->count; n++) v = V(2 + n), memcpy(place + n * size, &v, size);
            break;
        case ATOM: /* Compare and swap. */
            memcpy(&v, place = touch(t, GLOBAL, V(1) + V(2), size, 1), size);
            if (v == low(V(3), i->bits)) memcpy(place, &(Word){V(4)}, size);
            D(0) = v;
            break;
        case CP: {
            Copy c = {touch(t, SHARED, V(0) + V(1), 16, 1) - shared, (Word)touch(t, GLOBAL, V(2) + V(3), 16, 0), (uint32_t)V(5), t->batch};
            if (V(4) != 16 || c.size > 16 || t->copies == MAX_COPIES) fail(t, "a copy that is not emulated");
            for (int n = 0; n < 16; n++) shadows[c.to + n].awaited = 1;
            t->copy[t->copies++] = c;
            break;
        }
        case COMMIT: t->batch++; break;
        case WAIT: await_copies(t, V(0)); break;
        default: D(0) = i->kind >= FLOAT ? on_floats(t, i, V(1), V(2), V(3)) : on_integers(t, i, V(1), V(2), V(3), V(4));
        }
    }
}

/* A warp's instructions. The manual calls lane / 4 the groupID, and lane % 4 the threadID_in_group. */

static void load_matrices(Thread *warp, const Instruction *i) {
    uint16_t matrices[4][8][8];
    for (int m = 0; m < 4; m++) {
        int banks = 0;
        for (int row = 0; row < 8; row++) { /* Threads 8m to 8m + 7 give the addresses of matrix m's rows. */
            Thread *t = warp + 8 * m + row;
            memcpy(matrices[m][row], touch(t, SHARED, V(4) + V(5), 16, 0), 16);
            banks |= 1 << (V(4) + V(5)) / 16 % 8;
        }
        launch->bank_conflicts += banks != 255;
    }
    for (int lane = 0; lane < 32; lane++)
        for (int m = 0, row = lane / 4, column = lane % 4 * 2; m < 4; m++)
            warp[lane].r[i->a[m]] = i->mode == TRANS ? matrices[m][column][row] | (Word)matrices[m][column + 1][row] << 16
                                                     : matrices[m][row][column] | (Word)matrices[m][row][column + 1] << 16;
}

/* m16n8k8 and m16n8k16. The operands are 4 registers of D, depth / 4 of A, depth / 8 of B and 4 of C. */
static void multiply(Thread *warp, const Instruction *i) {
    int depth = i->count, first_b = 4 + depth / 4, first_c = first_b + depth / 8;
    float a[16][16], b[16][8];
    for (int lane = 0; lane < 32; lane++) {
        int group = lane >> 2, member = lane % 4;
        for (int n = 0; n < depth / 2; n++) {
            int row = n < 2 || (4 <= n && n < 6) ? group : group + 8, column = member * 2 + (n & 1) + (n >= 4 ? 8 : 0);
            a[row][column] = number(OF(warp + lane, 4 + n / 2) >> 16 * (n & 1), i->kind, 16);
        }
        for (int n = 0; n < depth / 4; n++)
            b[member * 2 + (n & 1) + (n >= 2 ? 8 : 0)][group] = number(OF(warp + lane, first_b + n / 2) >> 16 * (n & 1), i->kind, 16);
    }
    for (int lane = 0; lane < 32; lane++) {
        double d[4];
        for (int n = 0; n < 4; n++) {
            int row = (lane >> 2) + (n >= 2 ? 8 : 0), column = lane % 4 * 2 + (n & 1);
            d[n] = number(OF(warp + lane, first_c + n), FLOAT, 32);
            for (int k = 0; k < depth; k++) d[n] += (double)a[row][k] * b[k][column];
        }
        for (int n = 0; n < 4; n++) warp[lane].r[i->a[n]] = rounded(d[n], FLOAT, 32);
    }
}

static int op_of(Thread *t) { return launch->code[t->pc].op; }

/* Until every lane has ended or waits at the block's barrier. */
static void run_warp(Thread *warp, int lanes) {
    for (;;) {
        Thread *waiting = NULL;
        for (Thread *t = warp; t < warp + lanes; t++) {
            advance(t);
            if (op_of(t) > BAR) waiting = t;
        }
        if (!waiting) return;
        int pc = waiting->pc;
        const Instruction *i = launch->code + pc;
        for (Thread *t = warp; t < warp + lanes; t++) {
            int meets = i->op == MEET && (op_of(t) == RET || op_of(t) == MEET);
            if (lanes < 32 || (t->pc != pc && !meets)) fail(waiting, "only part of a warp is here");
        }
        Word passed[32];
        if (i->op == MEET) warp_time[(warp - threads) / 32]++;
        if (i->op == LDMATRIX) load_matrices(warp, i);
        if (i->op == MMA) multiply(warp, i);
        if (i->op == SHFL) { /* The butterfly, over the whole warp. */
            for (int lane = 0; lane < 32; lane++) passed[lane] = OF(warp + (lane ^ OF(warp + lane, 2)), 1);
            for (int lane = 0; lane < 32; lane++) warp[lane].r[i->a[0]] = passed[lane];
        }
        for (Thread *t = warp; t < warp + lanes; t++) t->pc += op_of(t) != RET;
    }
}

static void run_block(int block) {
    int count = launch->threads;
    memset(shared, 0xFF, launch->shared_bytes); /* NaN, in every type. */
    for (Thread *t = threads; t < threads + count; t++) t->r[0] = t - threads, t->r[1] = block, t->pc = t->batch = t->copies = 0;
    for (;;) {
        block_time++;
        for (int first = 0; first < count; first += 32) run_warp(threads + first, count - first < 32 ? count - first : 32);
        Thread *waiting = NULL;
        for (Thread *t = threads; t < threads + count; t++) {
            if (op_of(t) == BAR) waiting = t;
            else if (t->copies) fail(t, "a thread ends with copies on their way");
        }
        if (!waiting) return;
        int pc = waiting->pc;
        for (Thread *t = threads; t < threads + count; t++) {
            if (t->pc != pc) fail(t, "only part of a block meets at a barrier");
            t->pc++;
        }
    }
}

/* Blocks run from the last to the first, since no order is promised. */
void run(Launch *given) {
    if (!halves[1])
        for (int n = 0; n < 65536; n++) {
            int exponent = n >> 10 & 31, fraction = n & 1023;
            float size = exponent == 31 ? (fraction ? NAN : INFINITY) : exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
            halves[n] = n >> 15 ? -size : size;
        }
    launch = given, block_time = 0;
    size_t each = 8 * launch->registers + (launch->local_bytes + 7) / 8 * 8;
    uint8_t *const own = memset(malloc(each * launch->threads), 0xFF, each * launch->threads);
    threads = malloc(sizeof(Thread) * launch->threads);
    shared = malloc(launch->shared_bytes + 1), shadows = calloc(launch->shared_bytes + 1, sizeof(Shadow));
    for (int n = 0; n < launch->threads; n++) threads[n].r = (Word *)(own + n * each), threads[n].local = own + n * each + 8 * launch->registers;
    if (!setjmp(escape))
        for (int block = launch->blocks - 1; block >= 0; block--) run_block(block);
    free(own), free(threads), free(shared), free(shadows);
}
