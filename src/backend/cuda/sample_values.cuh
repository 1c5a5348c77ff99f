/* One row's values, spread over a team, and the passes over them. sampling.h has the definitions.
 *
 * Each block keeps a slice, padded with -infinity. A thread always has the same quads of it. Most
 * passes concern only values above some floor, and cost little for a quad that has none.
 */
#pragma once

#include "backend/cuda/sample_team.cuh"
#include "backend/sampling.h"

namespace fb
{

struct alignas(16) Quad {
    float v[4];

    __device__ float largest() const
    {
        return fmaxf(fmaxf(v[0], v[1]), fmaxf(v[2], v[3]));
    }
};

struct Values {
    /* The lowest rank of a value that is not banned. */
    static constexpr uint64_t LOWEST = uint64_t(0x00800000) << 32;

    Team team;
    Quad *quads;
    int quad_count, first_token; /* Of this block's slice. */
    float sharpness = 1;

    /* Set by `survey`. */
    float own_largest, best;
    uint64_t best_rank;

    __device__ int token_at(int quad) const
    {
        return first_token + 4 * quad;
    }

    __device__ float exponent(float value) const
    {
        return fb_sample_exponent(value, best, sharpness);
    }

    __device__ uint32_t weight(float value) const
    {
        return fb_sample_weight(exponent(value));
    }

    /* exp(exponent) to a few parts in a million, in a sixth of the instructions. */
    __device__ float roughly(float value) const
    {
        float power;

        asm("ex2.approx.ftz.f32 %0, %1;"
            : "=f"(power)
            : "f"((value - best) * fminf(sharpness * 1.44269504f, FLT_MAX)));
        return power;
    }

    /* Calls visit(value, rank) for this thread's values that rank from `low` to `high`. */
    template <typename Visit>
    __device__ void each_between(uint64_t low, uint64_t high, Visit visit) const
    {
        float floor = fb_rank_value(low);

#pragma unroll 2
        for (int i = threadIdx.x; i < quad_count; i += Team::THREADS) {
            Quad quad = quads[i];

            if (quad.largest() < floor)
                continue;
#pragma unroll
            for (int j = 0; j < 4; j++) {
                uint64_t rank = fb_rank(quad.v[j], token_at(i) + j);

                if (rank >= low && rank <= high)
                    visit(quad.v[j], rank);
            }
        }
    }

    /* Replaces each quad with source(its index), and finds the best value. Returns whether there
     * is a distribution. AHEAD quads are fetched at a time. */
    template <int AHEAD = 4, typename Source>
    __device__ bool survey(Source source)
    {
        int at = threadIdx.x, j = 0;
        bool broken = false;

        own_largest = -INFINITY;
        for (int first = threadIdx.x; first < quad_count; first += AHEAD * Team::THREADS) {
            Quad loaded[AHEAD];

#pragma unroll
            for (int k = 0; k < AHEAD; k++)
                if (first + k * Team::THREADS < quad_count)
                    loaded[k] = source(first + k * Team::THREADS);
#pragma unroll
            for (int k = 0, i = first; k < AHEAD; k++, i += Team::THREADS) {
                if (i >= quad_count)
                    break;
                quads[i] = loaded[k];
#pragma unroll
                for (float value : loaded[k].v)
                    broken |= fb_sample_is_broken(value);
                at = loaded[k].largest() > own_largest ? i : at;
                own_largest = fmaxf(own_largest, loaded[k].largest());
            }
        }
        while (j < 3 && quads[at].v[j] != own_largest)
            j++;
        Tally all = team.combine({fb_rank(own_largest, token_at(at) + j), broken});
        best_rank = all.most;
        best = fb_rank_value(best_rank);
        return all.sum == 0 && best_rank >= LOWEST;
    }

    /* Bans what ranks below `last`, or has an exponent below `least`. */
    __device__ void ban(uint64_t last, float least)
    {
        float floor = fb_rank_value(last);

        for (int i = threadIdx.x; i < quad_count; i += Team::THREADS) {
            Quad quad = quads[i], kept = {{-INFINITY, -INFINITY, -INFINITY, -INFINITY}};

            if (quad.largest() >= floor) {
#pragma unroll
                for (int j = 0; j < 4; j++)
                    if (fb_rank(quad.v[j], token_at(i) + j) >= last && exponent(quad.v[j]) >= least)
                        kept.v[j] = quad.v[j];
            }
            quads[i] = kept;
        }
        own_largest =
            own_largest > floor && exponent(own_largest) >= least ? own_largest : -INFINITY;
    }

    /* A radix selection. The ranks from the result up are the shortest run from the top that weighs
     * `target`, or all from `low` up if they weigh less. Unless WEIGHED, each weighs 1. */
    template <bool WEIGHED>
    __device__ uint64_t cut(uint64_t low, uint64_t target)
    {
        for (uint64_t high = best_rank;;) {
            int shift = max(64 - __clzll(high - low) - Team::BUCKET_BITS, 0);
            Team::Histogram &histogram = team.empty_histogram();

            each_between(low, high, [&](float value, uint64_t rank) {
                histogram[(rank - low) >> shift].add(WEIGHED ? weight(value) : 1);
            });
            Crossing found = team.crossing(histogram, target);
            if (found.bucket < 0)
                return low;
            low += uint64_t(found.bucket) << shift;
            high = low + min(high - low, (uint64_t(1) << shift) - 1);
            target -= found.weight_above;
            if (found.items == (WEIGHED ? 1 : target))
                return low;
        }
    }

    /* First a floor, above which there is little to count: the warps share out the count, and each
     * finds that many of its threads' largest values. */
    __device__ uint64_t cut_by_count(int count)
    {
        uint32_t own = fb_order_key(own_largest), reached = 0;

        for (int i = min(ceil_div(count, team.size() * Team::WARPS), 33); i > 0; i--) {
            reached = __reduce_max_sync(ALL_LANES, own);
            own = own == reached ? 0 : own;
        }
        return cut<false>(max(~team.combine({~reached, 0}).most << 32, LOWEST), count);
    }

    /* The weight of all that ranks above `rank`. */
    __device__ uint64_t weight_above(uint64_t rank)
    {
        float floor = fb_rank_value(rank);
        int last_token = fb_rank_index(rank);
        uint64_t sum = 0;

#pragma unroll 2
        for (int i = threadIdx.x; i < quad_count; i += Team::THREADS) {
            Quad quad = quads[i];
            uint32_t w[4];

            if (quad.largest() < floor)
                continue;
#pragma unroll
            for (int j = 0; j < 4; j++) {
                bool above =
                    quad.v[j] > floor || (quad.v[j] == floor && token_at(i) + j < last_token);

                w[j] = weight(quad.v[j]) & -uint32_t(above);
            }
            sum += uint64_t(w[0] + w[1]) + (w[2] + w[3]);
        }
        return team.combine({0, sum}).sum;
    }

    /* The weight of all values from `floor` up, by `roughly`. */
    __device__ uint64_t rough_weight_from(float floor)
    {
        float sum = 0;

#pragma unroll 4
        for (int i = threadIdx.x; i < quad_count; i += Team::THREADS) {
            Quad quad = quads[i];

#pragma unroll
            for (float value : quad.v)
                sum += value >= floor ? roughly(value) : 0;
        }
        return team.combine({0, __float2ull_rn(sum * 0x1p30f)}).sum;
    }

    /* The log of the sum of exp(exponent). Each quad's sum joins a total in fixed point. */
    __device__ float log_partition()
    {
        uint64_t sum = 0;

#pragma unroll 4
        for (int i = threadIdx.x; i < quad_count; i += Team::THREADS) {
            Quad q = quads[i];
            float terms = roughly(q.v[0]) + roughly(q.v[1]) + roughly(q.v[2]) + roughly(q.v[3]);

            sum += __float2ull_rn(terms * 0x1p40f);
        }
        return fb_log(float(team.combine({0, sum}).sum) * 0x1p-40f);
    }

    /* The rank of the best score among exponents from `least` up, and the rough weight of all.
     *
     * A score is at most exponent - log(uniform). So only where exp(exponent) reaches uniform *
     * exp(the warp's best score so far) are the logarithms worth taking. */
    __device__ Tally race(uint64_t key, float least)
    {
        int best_token = fb_rank_index(best_rank);
        uint64_t winner = fb_rank(fb_sample_score(0, fb_noise_bits(key, best_token)), best_token);
        float bar = 0.99f * __expf(fb_rank_value(winner)), sum = 0;

        for (int i = threadIdx.x; i < quad_count; i += Team::THREADS) {
            Quad quad = quads[i];
            bool hopeful[4];

#pragma unroll
            for (int j = 0; j < 4; j++) {
                /* 128, and the uniform's first 16 bits. */
                float shifted =
                    __uint_as_float(fb_noise_bits(key, token_at(i) + j) >> 16 | 0x43000000);

                hopeful[j] = fmaf(shifted, bar, -128 * bar) < roughly(quad.v[j]);
                sum += roughly(quad.v[j]);
            }
            if (!__any_sync(ALL_LANES, hopeful[0] || hopeful[1] || hopeful[2] || hopeful[3]))
                continue;
#pragma unroll
            for (int j = 0; j < 4; j++) {
                int token = token_at(i) + j;
                float e = exponent(quad.v[j]);

                if (hopeful[j] && e >= least)
                    winner =
                        max(winner, fb_rank(fb_sample_score(e, fb_noise_bits(key, token)), token));
            }
            uint32_t leading = __reduce_max_sync(ALL_LANES, uint32_t(winner >> 32));
            bar = 0.99f * __expf(fb_order_value(leading));
        }
        return team.combine({winner, __float2ull_rn(sum * 0x1p30f)});
    }

    /* A token's value, in every thread. */
    __device__ float value_of(int token)
    {
        unsigned quad = unsigned(token - first_token) / 4;
        bool own = quad < unsigned(quad_count) && quad % Team::THREADS == threadIdx.x;

        return fb_order_value(
            team.combine({own ? fb_order_key(quads[quad].v[token % 4]) : 0, 0}).most);
    }
};

} // namespace fb
