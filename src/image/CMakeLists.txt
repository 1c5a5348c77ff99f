fb_component(image
  SOURCES bitmap.c canvas.c exif.c jpeg.c png.c resize.c webp.c
  LINK fb_base m
  PACKAGES libjpeg libpng libwebpdemux)
set_source_files_properties(resize.c PROPERTIES COMPILE_OPTIONS -O3)
