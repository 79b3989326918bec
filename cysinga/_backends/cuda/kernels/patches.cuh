/* A convolution seen as a matrix of patches: a row for each output pixel, and a column, or term,
 * for each tap and channel. An element's site in the image is its row's plus its column's. */

/* Along the height or the width, output o sees the inputs at first + o * stride + tap * dilation.
 */
struct Axis {
    Divisor outputs, taps; /* prepared as 1 if there are no taps */
    int tap_count, inputs, first, stride, dilation;
    i64 in_stride, out_start, out_stride;
    int taps_before; /* in the earlier phases */
    i64 filter_start, filter_stride;
};

/* A strided input gradient has a phase for each remainder of the stride, with its own outputs and
 * taps, so that no zeros are multiplied. Anything else has one. blockIdx.z chooses the pair. */
constexpr int MOST_PHASES = 4;

struct Convolution {
    Axis rows[MOST_PHASES], columns[MOST_PHASES];
    int column_phases, window_width, images, groups;
    Divisor channels, filters, all_filters; /* the first two are of a group */
    i64 image_stride, channel_stride, out_image_stride;
    bool in_runs; /* whether the image's strides and channels leave every run whole */
};

struct alignas(16) Site {
    i64 offset; /* in bytes */
    u32 h, w;   /* which wrap around, to beyond the image, where they would be negative */
};

constexpr u32 FAR = 1u << 31; /* the h of a pixel, or the w of a term, that does not exist */

struct Patches {
    const Convolution &job;
    const Axis &rows, &columns;
    u32 pixels, terms;
    i64 terms_before;
};

DEVICE Patches patches_of(const Convolution &job, u32 phase) {
    const Axis &rows = job.rows[phase / job.column_phases];
    const Axis &columns = job.columns[phase % job.column_phases];
    i64 taps_before = rows.taps_before * job.window_width + rows.tap_count * columns.taps_before;
    return {job,
            rows,
            columns,
            job.images * rows.outputs.value * columns.outputs.value,
            rows.tap_count * columns.tap_count * job.channels.value,
            taps_before * job.channels.value};
}

/* A number below 2^31, as three digits of which the lower two have these bases. */
struct Digits {
    u32 high, middle, low;
};

DEVICE Digits digits_of(u32 number, const Divisor &middle, const Divisor &low) {
    u32 rest = quotient(number, low), high = quotient(rest, middle);
    return {high, rest - high * middle.value, number - rest * low.value};
}

DEVICE Site pixel_site(const Patches &p, u32 pixel, u32 end) {
    auto [image, row, column] = digits_of(pixel, p.rows.outputs, p.columns.outputs);
    u32 h = p.rows.first + row * p.rows.stride, w = p.columns.first + column * p.columns.stride;
    i64 offset =
        image * p.job.image_stride + (int)h * p.rows.in_stride + (int)w * p.columns.in_stride;
    return {offset * (i64)sizeof(Operand), pixel < end ? h : FAR, w};
}

DEVICE Site site_of_tap(const Patches &p, u32 row, u32 column, u32 channel) {
    u32 h = row * p.rows.dilation, w = column * p.columns.dilation;
    i64 offset = (int)h * p.rows.in_stride + (int)w * p.columns.in_stride;
    return {(offset + channel * p.job.channel_stride) * (i64)sizeof(Operand), h, w};
}

DEVICE Site term_site(const Patches &p, u32 term, u32 end) {
    auto [row, column, channel] = digits_of(term, p.columns.taps, p.job.channels);
    Site site = site_of_tap(p, row, column, channel);
    return {site.offset, site.h, term < end ? site.w : FAR};
}

DEVICE i64 output_place(const Patches &p, u32 pixel) {
    auto [image, row, column] = digits_of(pixel, p.rows.outputs, p.columns.outputs);
    return image * p.job.out_image_stride + p.rows.out_start + row * p.rows.out_stride +
           p.columns.out_start + column * p.columns.out_stride;
}

DEVICE bool is_inside(const Patches &p, const Site &pixel, const Site &term) {
    /* With &&, each load would get branches instead of a predicate. */
    return (pixel.h + term.h < p.rows.inputs) & (pixel.w + term.w < p.columns.inputs);
}

DEVICE const Operand *element_at(const Operand *x, const Site &pixel, const Site &term) {
    return (const Operand *)((const char *)x + term.offset + pixel.offset);
}

template <int N>
DEVICE Run<N> gather(const Patches &p, const Operand *__restrict__ x, const Site pixel,
                     const Site term) {
    Stored<N, Operand> seen = {};
    if (is_inside(p, pixel, term)) seen = fetch<N>(element_at(x, pixel, term));
    return widened(seen);
}

DEVICE i64 group_start(const Convolution &job, u32 group) {
    return group * job.channels.value * job.channel_stride;
}
