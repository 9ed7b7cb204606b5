/* The forward pass. Products are summed as integers, which is many times faster than software floats. */

#define FULL_SCALE 1e9f /* what a layer's largest input becomes */

static void dense(word *in, int columns, word *out, int rows, const weight *weights, const row *each) {
    float largest = 1e-9f;
    for (int i = 0; i < columns; i++) largest = at_least(size_of(in[i].real), largest);
    float gain = FULL_SCALE / largest, step = largest * (1 / FULL_SCALE);
    for (int i = 0; i < columns; i++) in[i].whole = (int32_t)(in[i].real * gain);
    for (word *end = out + rows; out < end; out++, each++) {
        int64_t sum = 0;
        const word *value = in;
        do sum += (int64_t)value->whole * *weights++;
        while (++value < in + columns);
        out->real = affine((float)sum * each->step, step, each->bias);
    }
}

#if NORMED_LAYERS
static void normalise(word *values, int count, const row *each) {
    float mean = 0, squares = 0, share = one_in((uint32_t)count);
    for (int i = 0; i < count; i++) mean += values[i].real;
    mean *= share;
    for (int i = 0; i < count; i++) {
        values[i].real -= mean;
        squares += values[i].real * values[i].real;
    }
    float gain = 1 / root(affine(squares, share, NORM_EPSILON), 2);
    for (int i = 0; i < count; i++) values[i].real = affine(values[i].real * gain, each[i].step, each[i].bias);
}
#endif

/* The inputs are at the start of `scratch`; the layers use its two ends in turn. Returns the outputs. */
static const word *forward(word *scratch) {
    const weight *weights = WEIGHTS;
    const row *rows = ROWS;
#if NORMED_LAYERS
    const row *norms = NORMS;
#endif
    word *in = scratch;
    for (int layer = 0;; layer++) {
        int columns = WIDTHS[layer], count = WIDTHS[layer + 1];
        word *out = layer % 2 ? scratch : scratch + SCRATCH_WORDS - count;
        dense(in, columns, out, count, weights, rows);
        if (layer == LAYERS - 1) return out;
        for (int i = 0; i < count; i++) out[i].real = at_least(out[i].real, 0);
#if NORMED_LAYERS
        if (NORMED_LAYERS >> layer & 1) normalise(out, count, norms), norms += count;
#endif
        in = out, weights += columns * count, rows += count;
    }
}
