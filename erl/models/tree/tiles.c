/* Flash attention over a prefix tree, in bfloat16 with float32 sums. `tiles.py` compiles it for one head WIDTH.
 *
 * A row is one head of one query. A tile is 32 rows that share a key head, and they lie across the lanes of two
 * vectors. So a softmax needs no sum across lanes, and the rows that see a key are the bits of one word. A tile reads
 * its keys where they are stored, a block at a time.
 */

#include <math.h>
#include <string.h>

#include "native.h"

#define ROWS 32
#define KEYS 64  /* in a block */
#define HEIGHT 8 /* of the part of a product that is held in registers */
#define LOG2_E 1.44269504f

typedef struct { /* [tokens, heads, WIDTH] */
    bfloat *data;
    int64_t token_stride, head_stride;
} Heads;

typedef struct {
    const int64_t *paths;     /* of all chains, one after another */
    const int64_t *starts;    /* [queries] of each query's path in those */
    const int64_t *positions; /* [queries] in its path */
    int64_t queries, key_heads, group, window;
    float scale;
} Tree;

/* Which keys a tile's rows see */

typedef struct { /* the part of a chain that lies in a tile */
    const int64_t *path;
    int64_t first;     /* its first query's position */
    int64_t low, high; /* its rows. The first query may begin before the tile, at a negative row */
} Run;

typedef struct {
    const Tree *tree;
    int64_t head, first_row;
    int rows, run_count, next_run;
    int64_t next_position, last_position;
    Run runs[ROWS];
} Tile;

typedef struct {
    int count;
    int64_t slots[KEYS];
    uint32_t seen_by[KEYS];
} Block;

INLINE int64_t tile_count(const Tree *tree) { return (tree->queries * tree->group + ROWS - 1) / ROWS; }

static void open_tile(Tile *tile, const Tree *tree, int64_t head, int64_t number) {
    int64_t first_row = number * ROWS;
    *tile = (Tile){.tree = tree, .head = head, .first_row = first_row, .next_position = INT64_MAX};
    tile->rows = least(ROWS, tree->queries * tree->group - first_row);
    Run *run = NULL;
    for (int64_t query = first_row / tree->group; query * tree->group < first_row + tile->rows; query++) {
        const int64_t *path = tree->paths + tree->starts[query];
        int64_t position = tree->positions[query];
        int64_t row = query * tree->group - first_row;
        if (!run || run->path != path) {
            run = &tile->runs[tile->run_count++];
            *run = (Run){.path = path, .first = position, .low = row};
        }
        run->high = least(row + tree->group, ROWS);
        tile->next_position = least(tile->next_position, greatest(0, position - tree->window + 1));
        tile->last_position = greatest(tile->last_position, position);
    }
}

INLINE uint32_t rows_that_see(const Tree *tree, const Run *run, int64_t position) {
    int64_t ahead = position - run->first;
    int64_t low = greatest(0, run->low + greatest(0, ahead) * tree->group);
    int64_t high = least(run->high, run->low + (ahead + tree->window) * tree->group);
    return low < high ? (1ull << high) - (1ull << low) : 0;
}

/* Keys come by position. Neighbouring runs that have the same key there share an entry. Returns 0 after the last. */
static int next_block(Tile *tile, Block *block) {
    int count = 0;
    for (; tile->next_position <= tile->last_position; tile->next_position++, tile->next_run = 0) {
        for (; tile->next_run < tile->run_count; tile->next_run++) {
            const Run *run = &tile->runs[tile->next_run];
            uint32_t rows = rows_that_see(tile->tree, run, tile->next_position);
            if (!rows) continue;
            int64_t slot = run->path[tile->next_position];
            if (count && block->slots[count - 1] == slot) {
                block->seen_by[count - 1] |= rows;
            } else if (count == KEYS) {
                return block->count = count;
            } else {
                block->slots[count] = slot;
                block->seen_by[count++] = rows;
            }
        }
    }
    for (; count % HEIGHT; count++) {
        block->slots[count] = block->slots[0];
        block->seen_by[count] = 0;
    }
    return block->count = count;
}

/* Between tensors and the operands of products */

INLINE bfloat *row_of(const Heads *heads, const Tile *tile, int row) {
    int64_t group = tile->tree->group, index = tile->first_row + row;
    int64_t head = tile->head * group + index % group;
    return heads->data + index / group * heads->token_stride + head * heads->head_stride;
}

static void read_rows(bfloat rows[ROWS][WIDTH], const Heads *heads, const Tile *tile) {
    for (int row = 0; row < tile->rows; row++) memcpy(rows[row], row_of(heads, tile, row), sizeof rows[row]);
    memset(rows + tile->rows, 0, (ROWS - tile->rows) * sizeof rows[0]);
}

INLINE void copy_row(bfloat *to, const bfloat *from) {
    for (int at = 0; at < WIDTH; at += 32) _mm512_store_si512(to + at, _mm512_loadu_si512(from + at));
}

static void read_keys(bfloat keys[KEYS][WIDTH], const Heads *heads, const Tile *tile, const Block *block) {
    const bfloat *head = heads->data + tile->head * heads->head_stride;
    for (int key = 0; key < block->count; key++) copy_row(keys[key], head + block->slots[key] * heads->token_stride);
}

/* From [count][width] to [count / 2][width] pairs, for a sum over the first dimension. */
INLINE void pair_down(pair *pairs, const bfloat *matrix, int count, int width) {
    __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    __m512i low = _mm512_add_epi32(_mm512_mullo_epi32(lanes, _mm512_set1_epi32(0x10001)), _mm512_set1_epi32(32 << 16));
    __m512i high = _mm512_add_epi16(low, _mm512_set1_epi16(16));
    for (int row = 0; row < count; row += 2)
        for (int at = 0; at < width; at += 32) {
            __m512i upper = _mm512_load_si512(matrix + row * width + at);
            __m512i lower = _mm512_load_si512(matrix + (row + 1) * width + at);
            _mm512_store_si512(pairs + row / 2 * width + at, _mm512_permutex2var_epi16(upper, low, lower));
            _mm512_store_si512(pairs + row / 2 * width + at + 16, _mm512_permutex2var_epi16(upper, high, lower));
        }
}

static void rows_to_lanes(pair lanes[WIDTH / 2][ROWS], bfloat rows[ROWS][WIDTH]) {
    for (int row = 0; row < ROWS; row++)
        for (int at = 0; at < WIDTH / 2; at++) lanes[at][row] = ((const pair *)rows[row])[at];
}

static void write_rows(const Heads *heads, const Tile *tile, float lanes[WIDTH][ROWS]) {
    ALIGNED bfloat narrow[WIDTH][ROWS];
    ALIGNED pair pairs[WIDTH / 2][ROWS];
    for (int at = 0; at < WIDTH; at++)
        _mm512_store_si512(narrow[at], narrowed(_mm512_load_ps(lanes[at]), _mm512_load_ps(lanes[at] + 16)));
    pair_down(*pairs, *narrow, WIDTH, ROWS);
    for (int row = 0; row < tile->rows; row++) {
        pair *to = (pair *)row_of(heads, tile, row);
        for (int at = 0; at < WIDTH / 2; at++) to[at] = pairs[at][row];
    }
}

/* Arithmetic */

/* out[height][width] = left[height][depth] @ right[depth][width], or with `add` it is added. `left` has any strides. */
INLINE void multiply(float *out, const pair *left, int down, int across, const pair *right, int height, int depth,
                     int width, int add) {
    for (int top = 0; top < height; top += HEIGHT)
        for (int column = 0; column < width; column += 32) {
            __m512 sums[HEIGHT][2];
            __m512 *corner = (__m512 *)(out + top * width + column);
#pragma GCC unroll 16
            for (int i = 0; i < 2 * HEIGHT; i++)
                sums[i / 2][i % 2] = add ? corner[i / 2 * (width / 16) + i % 2] : _mm512_setzero_ps();
            for (int step = 0; step < depth; step++) {
                __m512bh low = (__m512bh)_mm512_load_si512(right + step * width + column);
                __m512bh high = (__m512bh)_mm512_load_si512(right + step * width + column + 16);
#pragma GCC unroll 8
                for (int i = 0; i < HEIGHT; i++) {
                    __m512bh factor = (__m512bh)_mm512_set1_epi32(left[(top + i) * down + step * across]);
                    sums[i][0] = _mm512_dpbf16_ps(sums[i][0], factor, low);
                    sums[i][1] = _mm512_dpbf16_ps(sums[i][1], factor, high);
                }
            }
#pragma GCC unroll 16
            for (int i = 0; i < 2 * HEIGHT; i++) corner[i / 2 * (width / 16) + i % 2] = sums[i / 2][i % 2];
        }
}

/* Each key's dot product with each row. */
static void dot_keys(float out[KEYS][ROWS], bfloat keys[KEYS][WIDTH], pair lanes[WIDTH / 2][ROWS], int count) {
    multiply(*out, (pair *)keys, WIDTH / 2, 1, *lanes, count, WIDTH / 2, ROWS, 0);
}

/* Adds to each row its weighted sum of the keys. */
static void add_over_keys(float out[WIDTH][ROWS], bfloat weights[KEYS][ROWS], bfloat keys[KEYS][WIDTH], int count) {
    ALIGNED pair key_pairs[KEYS / 2][WIDTH], weight_pairs[KEYS / 2][ROWS];
    pair_down(*key_pairs, *keys, count, WIDTH);
    pair_down(*weight_pairs, *weights, count, ROWS);
    multiply(*out, *key_pairs, 1, WIDTH, *weight_pairs, WIDTH, count / 2, ROWS, 1);
}

/* Adds to each key's slot its weighted sum of the rows. */
static void add_over_rows(float out[][WIDTH], bfloat weights[KEYS][ROWS], pair rows[ROWS / 2][WIDTH],
                          const Block *block) {
    ALIGNED float sums[KEYS][WIDTH];
    multiply(*sums, (pair *)weights, ROWS / 2, 1, *rows, block->count, ROWS / 2, WIDTH, 0);
    for (int key = 0; key < block->count; key++)
        for (int at = 0; at < WIDTH; at += 16) {
            float *to = out[block->slots[key]] + at;
            _mm512_storeu_ps(to, _mm512_loadu_ps(to) + _mm512_load_ps(sums[key] + at));
        }
}

/* 2^x within 6e-5 of its value, or 0 outside the mask. A NaN stays one. */
INLINE __m512 power_of_two(__m512 x, __mmask16 mask) {
    x = _mm512_max_ps(_mm512_set1_ps(-100), x);
    __m512 whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT);
    __m512 part = x - whole;
    __m512 series = (((part * 0.00961813f + 0.05550411f) * part + 0.24022651f) * part + 0.69314718f) * part + 1.0f;
    return _mm512_maskz_scalef_ps(mask, series, whole);
}

/* The two passes. `log_sums`, [key heads, tiles, ROWS], holds log2 of each softmax's denominator between them. */

static void forward_tile(Tile *tile, const Heads *query, const Heads *key, const Heads *value, const Heads *output,
                         float log_sums[ROWS]) {
    ALIGNED bfloat rows[ROWS][WIDTH], keys[KEYS][WIDTH], weights[KEYS][ROWS];
    ALIGNED pair queries[WIDTH / 2][ROWS];
    ALIGNED float scores[KEYS][ROWS], totals[WIDTH][ROWS] = {0};
    read_rows(rows, query, tile);
    rows_to_lanes(queries, rows);
    float scale = tile->tree->scale * LOG2_E;
    __m512 shift[2] = {_mm512_set1_ps(-1e30f), _mm512_set1_ps(-1e30f)}, sum[2] = {0};
    Block block;
    while (next_block(tile, &block)) {
        read_keys(keys, key, tile, &block);
        dot_keys(scores, keys, queries, block.count);
        for (int half = 0; half < 2; half++) {
            __m512 top = shift[half];
            for (int k = 0; k < block.count; k++)
                top = _mm512_mask_max_ps(top, block.seen_by[k] >> 16 * half, top, ((__m512 *)scores[k])[half] * scale);
            __m512 fade = power_of_two(shift[half] - top, 0xFFFF);
            for (int at = 0; at < WIDTH; at++) ((__m512 *)totals[at])[half] *= fade;
            sum[half] *= fade;
            shift[half] = top;
        }
        for (int k = 0; k < block.count; k++) {
            __m512 low = power_of_two(((__m512 *)scores[k])[0] * scale - shift[0], block.seen_by[k]);
            __m512 high = power_of_two(((__m512 *)scores[k])[1] * scale - shift[1], block.seen_by[k] >> 16);
            sum[0] += low;
            sum[1] += high;
            _mm512_store_si512(weights[k], narrowed(low, high));
        }
        read_keys(keys, value, tile, &block);
        add_over_keys(totals, weights, keys, block.count);
    }
    for (int half = 0; half < 2; half++) {
        __m512 inverse = 1.0f / sum[half];
        for (int at = 0; at < WIDTH; at++) ((__m512 *)totals[at])[half] *= inverse;
    }
    write_rows(output, tile, totals);
    for (int row = 0; log_sums && row < ROWS; row++)
        log_sums[row] = shift[row / 16][row % 16] + log2f(sum[row / 16][row % 16]);
}

/* A gain is the loss's derivative by a weight, a slope that by a score, and a pull that by the output. */
static void backward_tile(Tile *tile, const Heads *query, const Heads *key, const Heads *value, const Heads *output,
                          const float log_sums[ROWS], const Heads *upstream, const Heads *query_gradient,
                          float key_gradient[][WIDTH], float value_gradient[][WIDTH]) {
    ALIGNED bfloat rows[ROWS][WIDTH], keys[KEYS][WIDTH], weights[KEYS][ROWS], slopes[KEYS][ROWS];
    ALIGNED pair queries[WIDTH / 2][ROWS], pulls[WIDTH / 2][ROWS], outputs[WIDTH / 2][ROWS];
    ALIGNED pair query_pairs[ROWS / 2][WIDTH], pull_pairs[ROWS / 2][WIDTH];
    ALIGNED float scores[KEYS][ROWS], gains[KEYS][ROWS], totals[WIDTH][ROWS] = {0};
    read_rows(rows, query, tile);
    rows_to_lanes(queries, rows);
    pair_down(*query_pairs, *rows, ROWS, WIDTH);
    read_rows(rows, upstream, tile);
    rows_to_lanes(pulls, rows);
    pair_down(*pull_pairs, *rows, ROWS, WIDTH);
    read_rows(rows, output, tile);
    rows_to_lanes(outputs, rows);
    __m512 mean_gain[2] = {0};
    for (int at = 0; at < WIDTH / 2; at++)
        for (int half = 0; half < 2; half++) {
            __m512bh pull = ((__m512bh *)pulls[at])[half];
            mean_gain[half] = _mm512_dpbf16_ps(mean_gain[half], pull, ((__m512bh *)outputs[at])[half]);
        }
    float scale = tile->tree->scale;
    Block block;
    while (next_block(tile, &block)) {
        read_keys(keys, value, tile, &block);
        dot_keys(gains, keys, pulls, block.count);
        read_keys(keys, key, tile, &block);
        dot_keys(scores, keys, queries, block.count);
        for (int k = 0; k < block.count; k++) {
            __m512 weight[2], slope[2];
#pragma GCC unroll 2
            for (int half = 0; half < 2; half++) {
                __m512 score = ((__m512 *)scores[k])[half] * (scale * LOG2_E);
                __m512 log_sum = _mm512_loadu_ps(log_sums + 16 * half);
                weight[half] = power_of_two(score - log_sum, block.seen_by[k] >> 16 * half);
                slope[half] = weight[half] * (((__m512 *)gains[k])[half] - mean_gain[half]) * scale;
            }
            _mm512_store_si512(weights[k], narrowed(weight[0], weight[1]));
            _mm512_store_si512(slopes[k], narrowed(slope[0], slope[1]));
        }
        add_over_keys(totals, slopes, keys, block.count);
        add_over_rows(key_gradient, slopes, query_pairs, &block);
        add_over_rows(value_gradient, weights, pull_pairs, &block);
    }
    write_rows(query_gradient, tile, totals);
}

/* `log_sums` may be null. */
void forward(const Tree *tree, const Heads *query, const Heads *key, const Heads *value, const Heads *output,
             float (*log_sums)[ROWS], int threads) {
    int64_t tiles = tile_count(tree);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t item = 0; item < tree->key_heads * tiles; item++) {
        Tile tile;
        open_tile(&tile, tree, item / tiles, item % tiles);
        forward_tile(&tile, query, key, value, output, log_sums ? log_sums[item] : NULL);
    }
}

/* `gradients` is [shares, key heads, keys and values, slots, WIDTH], and the caller sums the shares. Each has its own
 * tiles, in order, so no sum depends on which thread was quicker. */
void backward(const Tree *tree, const Heads *query, const Heads *key, const Heads *value, const Heads *output,
              float (*log_sums)[ROWS], const Heads *upstream, const Heads *query_gradient, float (*gradients)[WIDTH],
              int64_t slots, int shares, int threads) {
    int64_t tiles = tile_count(tree);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t item = 0; item < shares * tree->key_heads; item++) {
        int64_t head = item % tree->key_heads;
        float(*own)[WIDTH] = gradients + 2 * item * slots;
        memset(own, 0, 2 * slots * sizeof *own);
        for (int64_t number = item / tree->key_heads; number < tiles; number += shares) {
            Tile tile;
            open_tile(&tile, tree, head, number);
            backward_tile(&tile, query, key, value, output, log_sums[head * tiles + number], upstream, query_gradient,
                          own, own + slots);
        }
    }
}
