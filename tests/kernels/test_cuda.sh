#!/bin/sh
# Runs the back ends' test programs on CUDA. Start it in the build directory.
status=0
for subject in streams matmul stack norm mixture held attention delta top hyper ngram indexer select depth; do
    case $subject in
    matmul | stack | mixture) backends="cuda-f16 cuda-int8" ;;
    *) backends=cuda ;;
    esac
    for backend in $backends; do
        "tests/kernels/test_$subject" "$@" "$backend"
        case $? in
        0) ;;
        77) exit 77 ;;
        *) status=1 ;;
        esac
    done
done
exit $status
