# The tests of this folder are Python, and run under QEMU.
