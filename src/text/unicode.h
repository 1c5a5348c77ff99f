/* Character classes and normal forms. */
#pragma once

#include "text/utf8.h"

/* Each character is in exactly one class. They are bits so that a set is a mask. */
enum {
    FB_CHAR_LETTER = 1 << 0,  /* \p{L} */
    FB_CHAR_MARK = 1 << 1,    /* \p{M} */
    FB_CHAR_NUMBER = 1 << 2,  /* \p{N} */
    FB_CHAR_SYMBOL = 1 << 3,  /* \p{P} and \p{S} */
    FB_CHAR_NEWLINE = 1 << 4, /* CR and LF */
    FB_CHAR_BLANK = 1 << 5,   /* The rest of \s */
    FB_CHAR_OTHER = 1 << 6,
    FB_CHAR_SPACE = FB_CHAR_NEWLINE | FB_CHAR_BLANK,
};

unsigned fb_char_class(int32_t code);
bool fb_char_is_space(int32_t code);

typedef enum { FB_NFC, FB_NFKD } fb_normal_form;

/* Appends the normal form of valid UTF-8. Running out of memory shows in out->failed. */
void fb_unicode_normalize(fb_text text, fb_normal_form form, fb_buffer *out);
