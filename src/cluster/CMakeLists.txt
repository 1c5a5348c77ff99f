fb_component(cluster
  SOURCES balancer.c blocks.c dispatcher.c experts.c machines.c placement.c rank.c team.c
  LINK fb_backend Threads::Threads m)

# Only several machines need MPI. A wheel leaves it out, so that it runs where there is none.
pkg_check_modules(mpi QUIET IMPORTED_TARGET ompi-c)
if(mpi_FOUND AND NOT SKBUILD)
  set(have_mpi ON)
endif()
option(FINBACK_MPI "Run on several machines, under Open MPI's mpirun" ${have_mpi})
if(FINBACK_MPI)
  target_sources(fb_cluster PRIVATE mpi.c)
  target_link_libraries(fb_cluster PRIVATE PkgConfig::mpi)
else()
  target_sources(fb_cluster PRIVATE without_mpi.c)
endif()
