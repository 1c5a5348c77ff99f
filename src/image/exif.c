/* EXIF is a TIFF file: a byte order, the offset of a directory, and there entries of 12 bytes. */
#include <string.h>

#include "image/decoders.h"

#define ORIENTATION_TAG 0x0112
#define TYPE_LONG 4

/* Zero past the end. */
static size_t number_at(const uint8_t *tiff, size_t size_bytes, size_t offset, size_t width)
{
    size_t value = 0;

    for (size_t i = 0; i < width && offset + width <= size_bytes; i++)
        value = value << 8 | tiff[offset + (tiff[0] == 'M' ? i : width - 1 - i)];
    return value;
}

int fb_exif_orientation(const uint8_t *exif, size_t size_bytes)
{
    size_t directory, count;

    /* JPEG requires this prefix, and some writers keep it in the other formats. */
    if (size_bytes >= 6 && memcmp(exif, "Exif\0", 6) == 0) {
        exif += 6;
        size_bytes -= 6;
    }
    if (number_at(exif, size_bytes, 2, 2) != 42)
        return 1;
    directory = number_at(exif, size_bytes, 4, 4);
    count = number_at(exif, size_bytes, directory, 2);
    for (size_t entry = directory + 2; count-- > 0; entry += 12) {
        if (number_at(exif, size_bytes, entry, 2) == ORIENTATION_TAG) {
            size_t width = number_at(exif, size_bytes, entry + 2, 2) == TYPE_LONG ? 4 : 2;
            size_t value = number_at(exif, size_bytes, entry + 8, width);

            return value >= 1 && value <= 8 ? (int)value : 1;
        }
    }
    return 1;
}
