// What happens to a batch of pictures on the GPU once they are decoded. Plain C++, so that tests can run it on a CPU.

// As in images/gpu_layout.py.
struct Layout {
    double height, width, top, row_step, left, column_step, mirror_rows, mirror_columns, transposed;
    double mcu_height, mcu_width, zeros_may_be_flat, size_at, scan_end, mcu_bits;
};

// A picture's RGB bytes, which are null if it did not decode, and the bytes from one row to the next.
struct Source {
    const unsigned char* pixels;
    long long pitch;
};

enum Filter { LANCZOS = 1, BILINEAR = 2, BICUBIC = 3 };

__device__ float weight(int filter, float distance) {
    float d = fabsf(distance);
    if (filter == BILINEAR) return fmaxf(1 - d, 0);
    if (filter == BICUBIC) return d < 1 ? 1 + d * d * (1.5f * d - 2.5f) : d < 2 ? -0.5f * (d - 1) * (d - 2) * (d - 2) : 0;
    float angle = 3.14159265f * d;
    return d < 1e-4f ? 1 : d < 3 ? 3 * sinf(angle) * sinf(angle / 3) / (angle * angle) : 0;
}

// Along one axis, the samples that make one pixel of the result. As in Pillow, the filter widens as a picture shrinks.
struct Taps {
    int filter, first, end;
    float centre, scale;

    __device__ Taps(int filter, int index, float start, float step, int length) : filter(filter) {
        float spread = fmaxf(step, 1), reach = spread * (filter == BILINEAR ? 1 : filter == BICUBIC ? 2 : 3);
        centre = start + (index + 0.5f) * step - 0.5f;
        scale = 1 / spread;
        first = (int)fmaxf(centre - reach + 1, 0);
        end = (int)fminf(centre + reach + 1, length);
    }

    __device__ float operator[](int sample) const { return weight(filter, (sample - centre) * scale); }
};

__device__ float level(float value) { return fminf(fmaxf(floorf(value + 0.5f), 0), 255); }

// Resizes, crops and turns. A thread makes one pixel of one picture in `batch`, which is (pictures, rows, columns, 3).
extern "C" __global__ void resize(
    const Source* sources, const Layout* layouts, unsigned char* batch, int rows, int columns, int filter
) {
    int picture = blockIdx.y, pixel = blockIdx.x * blockDim.x + threadIdx.x;
    const Source source = sources[picture];
    const Layout& layout = layouts[picture];
    if (pixel >= rows * columns || !source.pixels) return;

    bool transposed = layout.transposed;
    int row = transposed ? pixel % columns : pixel / columns, column = transposed ? pixel / columns : pixel % columns;
    if (layout.mirror_rows) row = (transposed ? columns : rows) - 1 - row;
    if (layout.mirror_columns) column = (transposed ? rows : columns) - 1 - column;
    Taps down(filter, row, layout.top, layout.row_step, layout.height);
    Taps across(filter, column, layout.left, layout.column_step, layout.width);

    float across_total = 0, down_total = 0, red = 0, green = 0, blue = 0;
    for (int x = across.first; x < across.end; x++) across_total += across[x];
    for (int y = down.first; y < down.end; y++) {
        const unsigned char* line = source.pixels + y * source.pitch;
        float r = 0, g = 0, b = 0;
        for (int x = across.first; x < across.end; x++) {
            float share = across[x];
            r += share * line[3 * x], g += share * line[3 * x + 1], b += share * line[3 * x + 2];
        }
        // Pillow rounds to whole levels between its two passes.
        float share = down[y], scale = 1 / across_total;
        red += share * level(r * scale), green += share * level(g * scale), blue += share * level(b * scale);
        down_total += share;
    }
    unsigned char* result = batch + 3 * ((long long)picture * rows * columns + pixel);
    result[0] = level(red / down_total), result[1] = level(green / down_total), result[2] = level(blue / down_total);
}

// The standard deviation of the values that it is given.
struct Spread {
    float count = 0, sum = 0, squares = 0;

    __device__ void add(float value) { count += 1, sum += value, squares += value * value; }
    __device__ float get() const { return count < 2 ? 0 : sqrtf(fmaxf(squares - sum * sum / count, 0) / count); }
};

// Marks the pictures that can be trusted, one in each thread. Where a file's data ran out, the zeros behind it have
// drawn the same MCU again and again, apart from a shift in colour. So the last two must not look alike.
extern "C" __global__ void find_whole(const Source* sources, const Layout* layouts, bool* whole, int pictures) {
    int picture = blockIdx.x * blockDim.x + threadIdx.x;
    if (picture >= pictures) return;
    const Source source = sources[picture];
    const Layout& layout = layouts[picture];
    int height = layout.mcu_height, width = layout.mcu_width;
    whole[picture] = source.pixels != 0;
    if (!source.pixels || !width) return;

    int top = ((int)layout.height - 1) / height * height, left = ((int)layout.width - 1) / width * width;
    // Subsampled colours bleed one pixel into the neighbouring MCUs.
    int rim_rows = height / 16, rim_columns = width / 16;
    float change = 0, texture = 0;
    for (int channel = 0; channel < 3; channel++) {
        Spread differences, values;
        for (int y = top + rim_rows; y < top + height - rim_rows; y++) {
            for (int x = left + rim_columns; x < left + width - rim_columns; x++) {
                const unsigned char* last = source.pixels + y * source.pitch + 3 * x + channel;
                int now = last[0], before = last[-3 * width];
                values.add(now);
                bool clipped = now % 255 == 0 || before % 255 == 0;
                if (!clipped) differences.add(now - before);
            }
        }
        change += differences.get(), texture += values.get();
    }
    whole[picture] = change > 0.3f * (texture + 3) || (texture == 0 && !layout.zeros_may_be_flat);
}
