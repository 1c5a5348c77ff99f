#include "trial.h"

#include <string.h>

#include "base/error.h"
#include "base/numbers.h"

fb_status mask_by_trial(fb_matcher *matcher, int32_t count, uint32_t *mask, fb_error *err)
{
    memset(mask, 0, FB_CEIL_DIV(count, 32) * sizeof *mask);
    for (int32_t token = 0; token < count; token++) {
        bool allowed;

        FB_TRY(fb_matcher_accept(matcher, token, &allowed, err));
        fb_matcher_rollback(matcher, allowed);
        mask[token / 32] |= (uint32_t)allowed << token % 32;
    }
    return FB_OK;
}
