#include "shared/ipc/notify.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "shared/ipc/socket.h"
#include "shared/log.h"

static int manager = -1;

void notify_connect(void) {
    const char *address = getenv("NOTIFY_SOCKET");
    if (manager >= 0 || !address || !*address) return;
    struct err err;
    manager = socket_connect_datagram(address, &err);
    if (manager < 0) log_note("NOTIFY_SOCKET: %s", err.text);
}

void notify_ready(void) {
    static const char message[] = "READY=1\n";
    notify_connect();
    if (manager < 0) return;
    send(manager, message, strlen(message), MSG_NOSIGNAL);
    close(manager);
    manager = -1;
}
