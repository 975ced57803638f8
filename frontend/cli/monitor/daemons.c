#include "frontend/cli/monitor/daemons.h"

#include <unistd.h>

static struct journal_reader *borrow(struct client *client, bool is_of_ioserver, bool wants_detail,
                                     struct err *err) {
    struct work_request request = {WORK_JOURNAL, .journal = {is_of_ioserver, wants_detail}};
    int fd;
    if (client_fetch_fd(client, request, &fd, err) < 0) return NULL;
    struct journal_reader *reader = journal_reader_open(fd, err);
    if (!reader) err_prefix(err, "%s", is_of_ioserver ? "ntx-ioserver" : "ntx-gpuworker");
    if (fd >= 0) close(fd);
    return reader;
}

int daemon_journals_init(struct daemon_journals *journals, struct client *client, bool wants_detail,
                         struct err *err) {
    journals->ioserver = borrow(client, true, false, err);
    journals->worker = journals->ioserver ? borrow(client, false, wants_detail, err) : NULL;
    return journals->worker ? 0 : -1;
}

void daemon_journals_fini(struct daemon_journals *journals) {
    journal_reader_close(journals->worker);
    journal_reader_close(journals->ioserver);
}
