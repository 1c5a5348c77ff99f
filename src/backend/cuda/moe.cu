/* The mixture of experts around its products: routing, sorting rows by expert, and quantising.
 *
 * Launch  One block a row, or a pair.
 * Order   Atomics decide which of an expert's slots a row gets, which cannot change its bits.
 * Bound   Memory, and at few rows latency, which the products spend fetching weights.
 */
#include "backend/cuda/experts.cuh"
#include "backend/cuda/products.cuh"
#include "backend/cuda/row.cuh"
#include "backend/cuda/tuning.cuh"

namespace fb
{
namespace
{

constexpr int MAX_EXPERTS = 512, MAX_TOP = 32;

struct Step {
    fb_moe_op op;
    int experts, hidden_cols;
    uint32_t *counts; /* By expert; zero between operations. */
    Routing routing;
    SlotRows in, hidden_q8;
    bf16 *hidden; /* [pairs, hidden] */
    fb_tensor shared_q8;
};

/* Unsigned keys that order as the floats do, with -0 as +0. Zero is below them all. */
__device__ uint32_t ordered(float value)
{
    uint32_t bits = __float_as_uint(value + 0.0f);

    return max(bits & 0x80000000 ? ~bits : bits | 0x80000000, 1u);
}

/* One warp picks the best keys. Lane k ends with the k-th chosen expert, in ascending order. */
__device__ int choose(const uint32_t *keys, int experts, int top)
{
    int lane = threadIdx.x % 32, mine = INT32_MAX;
    uint32_t taken = 0;

    for (int pick = 0; pick < top; pick++) {
        uint32_t best = 0, best_at = 0;

        for (int at = 0; 32 * at + lane < experts; at++) {
            uint32_t key = taken >> at & 1 ? 0 : keys[32 * at + lane];

            if (key > best)
                best = key, best_at = at;
        }
        bool leading = best == __reduce_max_sync(ALL_LANES, best);
        int expert = __reduce_min_sync(ALL_LANES, leading ? 32 * best_at + lane : MAX_EXPERTS);

        if (expert % 32 == lane)
            taken |= 1u << expert / 32;
        if (lane == pick)
            mine = expert;
    }
    int sorted = 0;
    for (int pick = 0; pick < top; pick++) {
        int expert = __shfl_sync(ALL_LANES, mine, pick);

        if (lane == __popc(__ballot_sync(ALL_LANES, mine < expert)))
            sorted = expert;
    }
    return sorted;
}

/* Also quantises the shared expert's hidden row, which has the same moment in the layer. */
__global__ void __launch_bounds__(1024) route(Turn turn, const __grid_constant__ Step s)
{
    __shared__ float scores[MAX_EXPERTS];
    __shared__ uint32_t keys[MAX_EXPERTS];
    const fb_moe_op &op = s.op;
    int row = blockIdx.x, lane = threadIdx.x, expert = threadIdx.x;
    const float *biases = op.in_image && op.in_image[row] ? op.image_bias : op.bias;
    float bias = expert < s.experts ? biases[expert] : 0;

    turn.release();
    turn.wait();
    auto shared_hidden = HeldRow::load(op.shared_hidden.cols, row_of<bf16>(op.shared_hidden, row));
    if (expert < s.experts) {
        float logit = 0;

#pragma unroll 5
        for (int at = expert; at < op.logits.cols; at += s.experts)
            logit += row_of<float>(op.logits, row)[at];
        scores[expert] = sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
        keys[expert] = ordered(scores[expert] + bias);
    }
    shared_hidden.store_q8(s.shared_q8, row, shared_hidden.scale()); /* A barrier too. */
    if (threadIdx.x >= 32)
        return;

    int chosen = choose(keys, s.experts, op.top);
    float score = lane < op.top ? scores[chosen] : 0, total = warp_sum(score);
    if (lane < op.top) {
        s.routing.slot_of_pair[row * op.top + lane] = atomicAdd(&s.counts[chosen], 1);
        row_of<int>(op.chosen, row)[lane] = chosen;
        row_of<float>(op.weights, row)[lane] = op.scale * (score / (total + 1e-20f));
    }
}

__host__ __device__ int padded(int count)
{
    return ceil_div(count, 8) * 8;
}

__device__ int sum_before(int value)
{
    int sum = value;

    for (int distance = 1; distance < 32; distance *= 2) {
        int below = __shfl_up_sync(ALL_LANES, sum, distance);

        sum += threadIdx.x % 32 >= distance ? below : 0;
    }
    return sum - value;
}

/* One warp cuts each expert's slots into pieces of nearly equal size. */
__device__ void list_pieces(const Step &s, const int *counts)
{
    const Routing &routing = s.routing;
    int slots = 0, listed = 0;

    for (int expert = threadIdx.x; expert < ceil_div(s.experts, 32) * 32; expert += 32) {
        int count = expert < s.experts ? counts[expert] : 0;
        int pieces = ceil_div(count, routing.width);
        int slot = slots + sum_before(padded(count)), piece = listed + sum_before(pieces);

        slots = __shfl_sync(ALL_LANES, slot + padded(count), 31);
        listed = __shfl_sync(ALL_LANES, piece + pieces, 31);
        if (expert < s.experts)
            routing.expert_slots[expert] = {slot, count};
        for (int left = pieces; left > 0; left--) {
            int size = min(ceil_div(count, 16 * left) * 16, count);

            routing.pieces[piece++] = {expert, slot, size, pieces == 1};
            slot += size;
            count -= size;
        }
    }
    *routing.piece_count = listed;
}

/* Lanes four apart hold neighbouring words of SlotRows. After this swap, a lane's eight bytes lie
 * together there. The whole warp calls it. */
__device__ uint2 swap_for_slots(uint2 codes)
{
    bool odd = threadIdx.x & 4;
    uint32_t got = __shfl_xor_sync(ALL_LANES, odd ? codes.x : codes.y, 4);

    return odd ? uint2{got, codes.y} : uint2{codes.x, got};
}

__device__ void store_in_slot(const SlotRows &rows, int slot, int col, uint2 swapped)
{
    *reinterpret_cast<uint2 *>(rows.at(slot, col & 32 ? col - 32 + 4 : col)) = swapped;
}

/* Copies each row to its slots. One more block lists the pieces. */
__global__ void __launch_bounds__(1024) dispatch(Turn turn, const __grid_constant__ Step s)
{
    __shared__ int counts[MAX_EXPERTS], slots[MAX_TOP];
    const fb_moe_op &op = s.op;
    int row = max(int(blockIdx.x) - 1, 0), lane = threadIdx.x % 32;
    uint2 codes[HeldRow::RUNS];

    turn.release();
    turn.wait();
    int chosen = lane < op.top ? row_of<int>(op.chosen, row)[lane] : 0;
    int pair = row * op.top + min(lane, op.top - 1), slot = s.routing.slot_of_pair[pair];
    float weight = row_of<float>(op.weights, row)[min(lane, op.top - 1)], scale = op.in.scales[row];
#pragma unroll
    for (int run = 0; run < HeldRow::RUNS; run++)
        codes[run] = *reinterpret_cast<uint2 *>(row_of<uint8_t>(op.in, row) +
                                                min(HeldRow::column(run), op.in.cols - 8));
    for (int expert = threadIdx.x; expert < s.experts; expert += blockDim.x)
        counts[expert] = s.counts[expert];
    __syncthreads();
    if (blockIdx.x == 0) {
        if (threadIdx.x < 32)
            list_pieces(s, counts);
        return;
    }

    if (threadIdx.x < 32) {
        for (int choice = 0; choice < op.top; choice++) {
            int expert = __shfl_sync(ALL_LANES, chosen, choice), before = 0;

            for (int other = lane; other < expert; other += 32)
                before += padded(counts[other]);
            before = __reduce_add_sync(ALL_LANES, before);
            slot += lane == choice ? before : 0;
        }
        if (lane < op.top) {
            slots[lane] = slot;
            s.routing.pair_of_slot[slot] = pair;
            s.routing.term_of_slot[slot] = pair + row;
            s.routing.weight_of_slot[slot] = weight;
            s.in.scales[slot] = scale;
        }
    }
    __syncthreads();
    if (threadIdx.x < op.top)
        s.routing.slot_of_pair[pair] = slot;
#pragma unroll
    for (int run = 0; run < HeldRow::RUNS; run++) {
        uint2 swapped = swap_for_slots(codes[run]);

        for (int choice = 0; choice < op.top && HeldRow::column(run) < op.in.cols; choice++)
            store_in_slot(s.in, slots[choice], HeldRow::column(run), swapped);
    }
}

__global__ void __launch_bounds__(1024) quantise_hidden(Turn turn, const __grid_constant__ Step s)
{
    int slot = s.routing.slot_of_pair[blockIdx.x];

    turn.release();
    turn.wait();
    auto held = HeldRow::load(s.hidden_cols, s.hidden + size_t(blockIdx.x) * s.hidden_cols);
    float scale = held.scale();
#pragma unroll
    for (int run = 0; run < HeldRow::RUNS; run++) {
        uint2 swapped = swap_for_slots(held.runs[run].to_e4m3(inverse_of_power(scale)));

        if (HeldRow::column(run) < held.cols)
            store_in_slot(s.hidden_q8, slot, HeldRow::column(run), swapped);
    }
    if (threadIdx.x == 0)
        s.hidden_q8.scales[slot] = scale;
    for (int expert = threadIdx.x; blockIdx.x == 0 && expert < s.experts; expert += blockDim.x)
        s.counts[expert] = 0;
}

Step lay_out(Device &d, const fb_moe_op &op)
{
    Step s = {};
    Scratch scratch = {d};
    int pairs = op.rows * op.top, dim = op.in.cols, shared_cols = op.shared_hidden.cols;

    s.op = op;
    s.experts = op.experts->count;
    s.hidden_cols = op.experts->up.channels;
    s.counts = d.zeroed;
    int slots = padded(pairs + 7 * std::min(s.experts, pairs));
    int width = expert_tile_width(op.rows, op.top, s.experts);
    s.routing = {width,
                 scratch.take<int>(1),
                 scratch.take<Piece>(s.experts + pairs / width),
                 scratch.take<int2>(s.experts),
                 scratch.take<int>(pairs),
                 scratch.take<int>(slots),
                 scratch.take<int>(slots),
                 scratch.take<float>(slots)};
    s.in = {scratch.take<uint8_t>(size_t(slots) * dim), scratch.take<float>(slots), slots};
    s.hidden_q8 = {scratch.take<uint8_t>(size_t(slots) * s.hidden_cols), scratch.take<float>(slots),
                   slots};
    s.hidden = scratch.take<bf16>(size_t(pairs) * s.hidden_cols);
    s.shared_q8 = {scratch.take<uint8_t>(size_t(op.rows) * shared_cols),
                   FB_Q8,
                   shared_cols,
                   1,
                   1,
                   shared_cols,
                   scratch.take<float>(op.rows)};
    return s;
}

} // namespace

void moe(fb_backend *backend, const fb_moe_op *op)
{
    Device &d = device(backend);

    if (d.status != FB_OK || op->rows == 0)
        return;
    const fb_experts &experts = *op->experts;
    if (experts.count > MAX_EXPERTS || op->top > MAX_TOP)
        return fail(d, FB_INVALID, "CUDA routes to at most %d of %d experts, not %d of %d", MAX_TOP,
                    MAX_EXPERTS, op->top, experts.count);
    Step s = lay_out(d, *op);
    int dim = op->in.cols;
    fb_product shared = {op->rows, op->shared_down, s.shared_q8,
                         fb_tensor_columns(op->out, op->top * dim, dim)};

    launch(d, "route", route,
           {op->rows,
            std::max(HeldRow::threads(op->shared_hidden.cols), ceil_div(s.experts, 32) * 32)},
           s);
    launch(d, "dispatch", dispatch, {op->rows + 1, HeldRow::threads(dim)}, s);
    /* Coming here, this product also lets the next read its pieces early. */
    run_products(d, "shared down", &shared, 1);
    run_bank(d, "experts up",
             {experts.up, s.routing, s.in, s.hidden, s.routing.pair_of_slot, experts.limit,
              tuning("EAHEAD", 0)});
    launch(d, "experts quantise", quantise_hidden,
           {op->rows * op->top, HeldRow::threads(s.hidden_cols)}, s);
    run_bank(d, "experts down",
             {experts.down, s.routing, s.hidden_q8, static_cast<bf16 *>(op->out.data),
              s.routing.term_of_slot, 0, tuning("EAHEAD", 0)});
}

} // namespace fb
