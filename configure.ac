AC_INIT([ntx], [0.1.0])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_SRCDIR([shared/err.h])
AM_INIT_AUTOMAKE([foreign subdir-objects -Wall])
AM_SILENT_RULES([yes])

AC_PROG_CC
AM_PROG_AR
AC_PROG_RANLIB

dnl The least versions are the oldest that ntx has been built with. Ubuntu 22.04 has them all.
PKG_CHECK_MODULES([UV], [libuv >= 1.40])
PKG_CHECK_MODULES([URING], [liburing >= 2.0]) # which is what 2.1 calls itself
PKG_CHECK_MODULES([SECCOMP], [libseccomp >= 2.5.1])
PKG_CHECK_MODULES([PCRE2], [libpcre2-8 >= 10.36])
PKG_CHECK_MODULES([JANSSON], [jansson >= 2.13])
PKG_CHECK_MODULES([CURL], [libcurl >= 7.74])
PKG_CHECK_MODULES([MHD], [libmicrohttpd >= 0.9.72])
PKG_CHECK_MODULES([EDIT], [libedit >= 3.1])
PKG_CHECK_MODULES([NETTLE], [nettle >= 3.7])
AC_CHECK_LIB([unistring], [u8_normalize], [:], [AC_MSG_ERROR([ntx needs libunistring])])
AC_CHECK_FUNC([closefrom], [], [AC_MSG_ERROR([ntx needs glibc 2.34 or later])])
PKG_CHECK_MODULES([CMOCKA], [cmocka], [have_cmocka=yes], [have_cmocka=no])
AM_CONDITIONAL([HAVE_CMOCKA], [test "$have_cmocka" = yes])

AC_ARG_ENABLE([werror], AS_HELP_STRING([--enable-werror], [treat warnings as errors]))
AS_IF([test "$enable_werror" = yes], [
    AC_SUBST([WERROR], [-Werror])
    AC_SUBST([NVCC_WERROR], ["-Werror all-warnings -Xcompiler -Werror"])
])

AC_ARG_ENABLE([sanitizer],
    AS_HELP_STRING([--enable-sanitizer=address|thread],
                   [with CC=clang: ASan, UBSan and libFuzzer, or TSan]))
AS_CASE(["${enable_sanitizer:=no}"],
    [address], [
        sanitize="-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all"
        CFLAGS="$CFLAGS -fsanitize-coverage-allowlist=$srcdir/tests/fuzz/guides.txt"
    ],
    [thread], [sanitize=-fsanitize=thread],
    [no], [],
    [AC_MSG_ERROR([--enable-sanitizer takes address or thread])])
AS_IF([test -n "$sanitize"], [
    CFLAGS="$CFLAGS -O1 -gline-tables-only -fno-omit-frame-pointer $sanitize"
    LDFLAGS="$LDFLAGS $sanitize -Wl,-z,undefs" # libntx.so finds the runtime in its program
    AC_DEFINE([NTX_SANITIZE], [1])
])
AM_CONDITIONAL([HAVE_LIBFUZZER], [test "$enable_sanitizer" = address])

AC_ARG_WITH([cuda], AS_HELP_STRING([--without-cuda], [build the CPU back end only]))
AC_ARG_WITH([cuda-arch],
    AS_HELP_STRING([--with-cuda-arch=LIST],
                   [compute capabilities to compile for, such as "86 89"
                    (default: those of 80 86 89 90 120 that nvcc knows)]))
AC_ARG_VAR([NVCC], [CUDA compiler])
AC_ARG_VAR([NVCCFLAGS], [CUDA compiler flags])
AS_IF([test "$with_cuda" = no], [NVCC=], [
    NVCC=$(NVCC=$NVCC "$srcdir/scripts/find_nvcc")
    AS_IF([test $? = 2], [AC_MSG_ERROR([$NVCC: install a newer toolkit from
https://developer.nvidia.com/cuda-downloads, or give --without-cuda])])
])
AS_IF([test -n "$NVCC"], [
    cuda_root=$(dirname "$(dirname "$(readlink -f "$NVCC")")")
    AS_IF([test -z "$with_cuda_arch"], [
        for arch in 80 86 89 90 120; do
            "$NVCC" --list-gpu-code | grep -qx "sm_$arch" && with_cuda_arch="$with_cuda_arch $arch"
        done
    ])
    for arch in $with_cuda_arch; do
        CUDA_GENCODE="$CUDA_GENCODE -gencode=arch=compute_$arch,code=sm_$arch"
    done
    # PTX of the last one lets the driver compile for later cards.
    AC_SUBST([CUDA_GENCODE], ["$CUDA_GENCODE -gencode=arch=compute_$arch,code=compute_$arch"])
    AS_IF([test "$cuda_root" != /usr], [CUDA_CFLAGS="-isystem $cuda_root/include"])
    AC_SUBST([CUDA_CFLAGS])
    AC_SUBST([CUDA_LIBS], ["-L$cuda_root/lib64 -L$cuda_root/lib -lcudart_static -lstdc++ -ldl -lrt"])
    AC_DEFINE([HAVE_CUDA], [1])
    AC_DEFINE_UNQUOTED([NTX_CUDA_PTX_ARCH], [$arch])
    cuda_major=$("$NVCC" --version | sed -n 's/.*release \(@<:@0-9@:>@*\).*/\1/p')
    AC_DEFINE_UNQUOTED([NTX_CUDA_MAJOR], [$cuda_major])
], [test "$with_cuda" = yes], [AC_MSG_ERROR([--with-cuda was given, but there is no nvcc])])
AM_CONDITIONAL([HAVE_CUDA], [test -n "$NVCC"])

AC_CONFIG_FILES([Makefile])
AC_OUTPUT

AS_IF([test -n "$NVCC"], [AC_MSG_NOTICE([back ends: CPU, and CUDA for compute capability $with_cuda_arch])],
      [test "$with_cuda" = no], [AC_MSG_NOTICE([back ends: CPU])],
      [AC_MSG_NOTICE([no nvcc: building the CPU back end only. For the GPU, install the CUDA Toolkit
from https://developer.nvidia.com/cuda-downloads and configure again.])])
