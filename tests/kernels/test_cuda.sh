#!/bin/sh
# Runs the back ends' test programs on CUDA. Start it in the build directory.
status=0
for subject in streams matmul stack norm mixture attention delta top hyper ngram indexer select depth; do
    "tests/kernels/test_$subject" "$@" cuda
    case $? in
    0) ;;
    77) exit 77 ;;
    *) status=1 ;;
    esac
done
exit $status
