/* Finback: an inference engine for DeepSeek-V4.1-Flash.
 *
 * The library neither prints nor exits. A call that can fail returns a status and, if err is not
 * NULL, writes a message there.
 */
#ifndef FINBACK_H
#define FINBACK_H

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    FB_OK,
    FB_INVALID,   /* The input is wrong, or asks for something unsupported. */
    FB_IO,        /* A file or the network failed. */
    FB_NO_MEMORY, /* Host or device memory ran out, or would. */
    FB_DEVICE,    /* The GPU is unusable or failed. */
} fb_status;

typedef struct {
    char message[1024];
} fb_error;

#ifdef __cplusplus
}
#endif

#endif
