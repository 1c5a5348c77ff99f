/* A name for a checkpoint's content. Two releases may share a config.json, so it covers the
 * weights.
 */
#pragma once

#include "base/hash.h"
#include "finback.h"

/* SHA-256 over the names and SHA-256 of config.json, tokenizer.json (from which Engram's classes
 * come), the index and the shards. It does not depend on where the folder is.
 *
 * A file that links into the hub's cache has its hash for a name. Others are read, which is slow
 * once: the result is kept in $XDG_CACHE_HOME/finback, if possible, until the file changes. */
fb_status fb_checkpoint_identity(const char *folder, fb_digest *out, fb_error *err);
