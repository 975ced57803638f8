# The C tests of profiling.
