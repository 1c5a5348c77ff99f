/* Repacks MXFP4 experts into Banks. Nothing is rounded: a row keeps its largest scale, and each
 * block the distance from it. */
#include "backend/cuda/crew.cuh"
#include "backend/cuda/exchange.cuh"
#include "backend/cuda/experts.cuh"
#include "backend/cuda/loader.cuh"

namespace fb
{
namespace
{

constexpr int TOP_EXPONENT = 12; /* It puts 6 at E4M3's highest exponent; 1 is the lowest normal. */

struct Packing {
    Bank bank;
    const fb_weight *weights; /* [sides][experts], on the device */
    int experts, slots;
    uint8_t *is_outlier; /* [experts][channels] */
};

/* The kernel expands the low and the high four nibbles into a register each. Their signs go where
 * one mask finds them: at the top of each byte, and a nibble below that. */
__device__ uint32_t move_signs(uint32_t word)
{
    uint32_t moved = word & 0x77777777;

#pragma unroll
    for (int i = 0; i < 8; i++)
        moved |= (word >> (4 * i + 3) & 1) << (i % 4 * 8 + (i < 4 ? 7 : 3));
    return moved;
}

/* One block a tile, whose threads each pack what they will later read. */
__global__ void pack(Turn turn, const __grid_constant__ Packing p)
{
    const Bank &bank = p.bank;
    int expert = blockIdx.y, thread = threadIdx.x, scale_blocks = 4 * bank.k_blocks;
    size_t tile = size_t(expert) * bank.tiles + blockIdx.x;

    turn.wait();
    for (int which = 0; which < 4; which++) {
        int row = thread / 128 * 128 + which / 2 * 64 + thread / 32 % 4 * 16 + which % 2 * 8 +
                  thread % 32 / 4;
        Source source(bank.pairing, blockIdx.x * Bank::TILE_ROWS + row);
        const fb_weight &w = p.weights[source.side * p.experts + expert];
        size_t first = size_t(min(source.channel, bank.channels - 1)) * scale_blocks + thread % 4;
        const uint4 *values = static_cast<const uint4 *>(w.data) + first;
        const uint8_t *scales = w.scales + first;
        int highest = 0, lowest = 255;

        for (int block = 0; block < scale_blocks; block += 4) {
            uint4 v = values[block];

            if ((v.x | v.y | v.z | v.w) & 0x77777777) {
                highest = max(highest, scales[block]);
                lowest = min(lowest, scales[block]);
            }
        }
        highest = int(warp_max<4>(highest));
        if (highest - lowest >= TOP_EXPONENT && source.channel < bank.channels)
            p.is_outlier[expert * bank.channels + source.channel] = 1;
        bank.scales[tile * Bank::TILE_ROWS + row] = ldexpf(1, highest - 127 + 6 - TOP_EXPONENT);

        for (int block = 0; block < bank.k_blocks; block++) {
            uint8_t *stage = bank.blocks + (tile * bank.k_blocks + block) * Bank::STAGE_BYTES;
            uint16_t &exponents = reinterpret_cast<uint16_t *>(stage + Bank::VALUE_BYTES)[thread];
            int exponent =
                TOP_EXPONENT - min(max(highest - scales[4 * block], 0), TOP_EXPONENT - 1);
            uint4 v = values[4 * block];

            reinterpret_cast<uint4 *>(stage)[(thread / 128 * 4 + which) * 128 + thread % 128] = {
                move_signs(v.x), move_signs(v.y), move_signs(v.z), move_signs(v.w)};
            exponents = (which ? exponents : 0) | exponent << 4 * which;
        }
    }
}

__global__ void record_outliers(Turn turn, const __grid_constant__ Packing p)
{
    const Bank &bank = p.bank;
    auto *record = const_cast<uint8_t *>(bank.records) +
                   size_t(blockIdx.x * gridDim.y + blockIdx.y) * bank.record_bytes();
    int value_bytes = 64 * bank.k_blocks, scale_bytes = 4 * bank.k_blocks;

    turn.wait();
    int2 outlier = bank.outliers[blockIdx.x];
    const fb_weight &w = p.weights[blockIdx.y * p.experts + outlier.x];
    for (int i = threadIdx.x; i < bank.record_bytes(); i += blockDim.x)
        record[i] = i < value_bytes
                        ? static_cast<const uint8_t *>(w.data)[size_t(outlier.y) * value_bytes + i]
                        : w.scales[size_t(outlier.y) * scale_bytes + i - value_bytes];
}

void keep_outliers(Device &d, Packing &p)
{
    Bank &bank = p.bank;
    std::vector<uint8_t> flags(size_t(p.experts) * bank.channels);
    std::vector<int2> outliers;

    download(d, flags.data(), p.is_outlier, flags.size());
    for (size_t i = 0; i < flags.size(); i++)
        if (flags[i])
            outliers.push_back({int(i / bank.channels), int(i % bank.channels)});
    if (outliers.empty())
        return;
    auto *marks = static_cast<bool *>(d.alloc_host(&d, p.slots));
    for (int slot = 0; marks && slot < p.slots; slot++)
        marks[slot] = std::any_of(outliers.begin(), outliers.end(),
                                  [slot](int2 outlier) { return outlier.x == slot; });
    bank.has_outliers = marks;
    auto *list = allocate<int2>(d, outliers.size());
    upload(d, list, outliers.data(), outliers.size());
    bank.outliers = list;
    bank.outlier_count = int(outliers.size());
    bank.records = allocate<uint8_t>(d, outliers.size() * bank.sides() * bank.record_bytes());
    launch(d, "load", record_outliers, {dim3(bank.outlier_count, bank.sides()), 256}, p);
    check(d, cudaStreamSynchronize(d.stream), "loading experts");
}

/* A gated bank's weights are every expert's gate, and then every expert's other. */
Bank make_bank(Device &d, int experts, int slots, std::vector<fb_weight> weights)
{
    const fb_weight &first = weights.front();
    Packing p = {{}, nullptr, experts, slots, nullptr};
    Bank &bank = p.bank;

    if (first.cols % 128)
        fail(d, FB_INVALID, "CUDA needs experts whose widths are multiples of 128, not %d",
             first.cols);
    bank.pairing = int(weights.size()) > experts ? Pairing::GATED : Pairing::NONE;
    bank.channels = first.rows;
    bank.tiles = ceil_div(bank.channels * bank.sides(), Bank::TILE_ROWS);
    bank.k_blocks = first.cols / 128;
    bank.blocks =
        allocate<uint8_t>(d, size_t(slots) * bank.tiles * bank.k_blocks * Bank::STAGE_BYTES);
    bank.scales = allocate<float>(d, size_t(slots) * bank.tiles * Bank::TILE_ROWS);

    size_t list_bytes = weights.size() * sizeof(fb_weight),
           flag_bytes = size_t(experts) * bank.channels;
    fb_weight *list = nullptr;
    if (load(d, weights.data(), int(weights.size())) &&
        check(d, cudaMallocAsync(&list, list_bytes + flag_bytes, d.stream), "loading experts")) {
        p.weights = list;
        p.is_outlier = reinterpret_cast<uint8_t *>(list + weights.size());
        check(d, cudaMemsetAsync(p.is_outlier, 0, flag_bytes, d.stream), "loading experts");
        upload(d, list, weights.data(), weights.size());
        launch(d, "load", pack, {dim3(bank.tiles, experts), 256}, p);
        keep_outliers(d, p);
    }
    if (list)
        cudaFreeAsync(list, d.stream);
    return bank;
}

} // namespace

const fb_experts *make_experts(fb_backend *backend, const fb_experts_spec *spec)
{
    Device &d = device(backend);
    int count = spec->count, slots = count + spec->spare;
    fb_experts *experts = keep(d, fb_experts{{}, {}, slots, spec->limit});
    std::vector<fb_weight> up(spec->gate, spec->gate + spec->count);
    std::vector<fb_weight> down(spec->down, spec->down + spec->count);

    up.insert(up.end(), spec->up, spec->up + spec->count);
    load_later(d, [=](Device &worker) { experts->up = make_bank(worker, count, slots, up); });
    load_later(d, [=](Device &worker) { experts->down = make_bank(worker, count, slots, down); });
    return experts;
}

/* Outliers' records are not part of a slot, so an expert that has any stays where it is. */
int32_t expert_regions(const fb_experts *experts, int32_t slot, fb_region out[FB_EXPERT_REGIONS])
{
    int32_t count = 0;

    for (const Bank *bank : {&experts->up, &experts->down}) {
        size_t block_bytes = size_t(bank->tiles) * bank->k_blocks * Bank::STAGE_BYTES;
        size_t scales = size_t(bank->tiles) * Bank::TILE_ROWS;

        if (bank->has_outliers && bank->has_outliers[slot])
            return 0;
        out[count++] = {bank->blocks + slot * block_bytes, block_bytes};
        out[count++] = {bank->scales + slot * scales, scales * sizeof(float)};
    }
    return count;
}

} // namespace fb
