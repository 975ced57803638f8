/*
 * Preloaded into llama.cpp's programs. Their log is written by a thread that they do not wait for
 * at the exit, so a busy machine would lose its end.
 */

/* Weak, since only some builds of llama.cpp have these in a shared library. */
void *common_log_main(void) __asm__("_Z15common_log_mainv") __attribute__((weak));
void common_log_pause(void *log) __asm__("_Z16common_log_pauseP10common_log") __attribute__((weak));

__attribute__((destructor)) static void flush_log(void) {
    if (common_log_main && common_log_pause) common_log_pause(common_log_main());
}
