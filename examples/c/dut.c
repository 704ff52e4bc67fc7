/* Puts numerics.c on a pipe: reads rows, and repeats each with its result.
 *
 *   cc -O2 -ffp-contract=off -o dut dut.c numerics.c -lm
 *   OP=encode/f32/e4m3fn/nearest-even/saturate
 *   fpsim gen $OP | ./dut | fpsim verify $OP
 *   fpsim check exec:./dut
 *   ./dut --shard 3f | sha256sum
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "numerics.h"

enum { MAX_WORDS = NVFP4_BLOCK + 1 };

typedef struct {
    const char *id;
    int words;
    void (*answer)(const uint32_t *words);
} Operation;

static void f32_saturating(const uint32_t *words) { printf(" %02x", e4m3fn_from_bits(words[0], true)); }
static void f32_nonfinite(const uint32_t *words) { printf(" %02x", e4m3fn_from_bits(words[0], false)); }
static void bf16_saturating(const uint32_t *words) { printf(" %02x", e4m3fn_from_bits(words[0] << 16, true)); }

static void quantize(const uint32_t *words) {
    float values[MAX_WORDS];
    uint8_t codes[NVFP4_BLOCK];
    memcpy(values, words, sizeof values);
    uint8_t scale = nvfp4_quantize(values, values[NVFP4_BLOCK], codes);
    for (int i = 0; i < NVFP4_BLOCK; i++) printf(" %x", codes[i]);
    printf(" %02x", scale);
}

static const Operation OPERATIONS[] = {
    {"encode/f32/e4m3fn/nearest-even/saturate", 1, f32_saturating},
    {"encode/f32/e4m3fn/nearest-even/nonfinite", 1, f32_nonfinite},
    {"encode/bf16/e4m3fn/nearest-even/saturate", 1, bf16_saturating},
    {"quantize/f32/nvfp4:torchao", MAX_WORDS, quantize},
    {"quantize/f32/nvfp4", MAX_WORDS, quantize},
    {NULL, 0, NULL},
};

static int fail(const char *why, const char *what) {
    fprintf(stderr, "dut: %s: %s\n", why, what);
    return EXIT_FAILURE;
}

/* The bytes whose SHA-256 is published, for the saturating cast. */
static int write_shard(const char *name) {
    char *end;
    unsigned long shard = strtoul(name, &end, 16);
    if (end == name || *end || shard > 0xff) return fail("a shard is 00 to ff", name);
    for (uint32_t low = 0; low < 1u << 24; low++) {
        uint8_t code = e4m3fn_from_bits((uint32_t)shard << 24 | low, true);
        putchar(code == 0xff ? 0x7f : code);
    }
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    if (argc == 3 && !strcmp(argv[1], "--shard")) return write_shard(argv[2]);
    for (const Operation *each = OPERATIONS; each->id; each++) printf("// supports: %s\n", each->id);

    const Operation *op = OPERATIONS;
    char line[1024], id[128];
    while (fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\r\n")] = '\0';
        if (sscanf(line, "// op: %127s", id) == 1) {
            for (op = OPERATIONS; op->id && strcmp(op->id, id); op++) {}
            if (!op->id) return fail("no such operation", id);
        }
        fputs(line, stdout);
        if (line[0] && line[0] != '/') {
            uint32_t words[MAX_WORDS];
            for (int i = 0, at = 0, used; i < op->words; i++, at += used) {
                if (sscanf(line + at, "%" SCNx32 "%n", &words[i], &used) != 1) return fail("not a row", line);
            }
            op->answer(words);
        }
        putchar('\n');
    }
    return EXIT_SUCCESS;
}
