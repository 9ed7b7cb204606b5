/* Arithmetic for a core without a floating-point unit, in little code. No value here is ever NaN. */

/* A float operation is a library call on such a core, so a copy of one of these costs more than a call. */
#ifdef __GNUC__
#define SHARED static __attribute__((noinline, unused))
#else
#define SHARED static
#endif

#define ONE_BITS 0x3F800000
#define INFINITE_BITS 0x7F800000
#define SIZE_BITS 0x7FFFFFFF

typedef union {
    float real;
    int32_t whole;
} word;

static int32_t bits_of(float value) { return (word){.real = value}.whole; }
static float from_bits(int32_t bits) { return (word){.whole = bits}.real; }
static float size_of(float value) { return from_bits(bits_of(value) & SIZE_BITS); }
static bool is_positive(float value) { return bits_of(value) > 0; }
static uint32_t at_most(uint32_t count, uint32_t limit) { return count < limit ? count : limit; }
SHARED uint32_t no_less(uint32_t count, uint32_t floor) { return count > floor ? count : floor; }
static float flag(bool set) { return from_bits(set * ONE_BITS); }

/* Floats that are not negative are in the order of their bits. */
static bool smaller(float size, float other) { return bits_of(size) < bits_of(other); }

/* The value, with its size cut to `limit`. */
SHARED float cut(float value, float limit) {
    int32_t sign = bits_of(value) & ~SIZE_BITS;
    return smaller(size_of(value), limit) ? value : from_bits(bits_of(limit) | sign);
}

/* For a `floor` that is not negative. */
SHARED float at_least(float value, float floor) { return smaller(value, floor) ? floor : value; }

SHARED float distance(float a, float b) { return size_of(a - b); }
static bool differ(float a, float b) { return is_positive(distance(a, b)); }
SHARED void reduce(float *size, float amount) { *size = at_least(*size - amount, 0); }
SHARED float affine(float value, float gain, float offset) { return value * gain + offset; }
SHARED float to_ms(uint32_t us) { return (float)us / 1000; }
SHARED void follow(float *mean, float value, float gain) { *mean += (value - *mean) * gain; }
SHARED float one_in(uint32_t count) { return 1 / (float)count; }

SHARED float times_power(float value, float base, uint32_t exponent) {
    while (exponent--) value *= base;
    return value;
}

/* Newton's method, from a guess that divides the exponent. */
SHARED float root(float value, int32_t degree) {
    float guess = from_bits((bits_of(value) - ONE_BITS) / degree + ONE_BITS);
    float gain = one_in((uint32_t)degree);
    for (int32_t i = 0; i <= degree; i++)
        follow(&guess, value / times_power(guess, guess, (uint32_t)degree - 2), gain);
    return guess;
}

/* The exponent, and the series of artanh for the rest, which lies between 0.71 and 1.42. */
SHARED float logarithm(float value) {
    int32_t exponent = (bits_of(value) + 0x4AFB0D) / 0x800000 - 127;
    float rest = from_bits(bits_of(value) - exponent * 0x800000);
    float s = (rest - 1) / (rest + 1), square = s * s;
    float series = affine(affine(affine(2.0f / 7, square, 0.4f), square, 2.0f / 3), square, 2);
    return affine(series, s, (float)exponent * 0.69314718f);
}
