/* What one more byte does to a value that is being read. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_SCAN_H
#define NTX_FRONTEND_TEXT_GRAMMAR_SCAN_H

enum scan_result {
    SCAN_REFUSED = 0,   /* no allowed value begins like this */
    SCAN_MORE = 1 << 0, /* the value may go on */
    SCAN_DONE = 1 << 1, /* the value may end here */
    SCAN_EITHER = SCAN_MORE | SCAN_DONE,
};

#endif
