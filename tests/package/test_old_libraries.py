"""Ubuntu 22.04 has liburing 2.1 and Jansson 2.13. A newer system compiles calls that those lack."""

import re

from tests.support.places import SOURCE

# Before adding one, find it in liburing.h of 2.1.
IN_LIBURING_2_1 = """
    cqe_get_data cqe_seen get_sqe peek_cqe prep_read queue_exit queue_init register_files
    sq_ready sqe_set_data sqe_set_flags submit wait_cqe
"""
SINCE_JANSSON_2_14 = r"json_object_(?:getn|setn|deln|iter_key_len|keylen_foreach)\w*"


def calls(pattern):
    folders = ("frontend", "gpuworker", "ioserver", "shared")
    files = [path for folder in folders for path in (SOURCE / folder).rglob("*.[ch]")]
    return {name for path in files for name in re.findall(rf"\b{pattern}(?=\()", path.read_text())}


def test_liburing_2_1_has_every_call():
    assert calls(r"io_uring_(\w+)") <= set(IN_LIBURING_2_1.split())


def test_jansson_2_13_has_every_call():
    assert calls(SINCE_JANSSON_2_14) == set()
