/* Tells a service manager that this process is ready, by the protocol of sd_notify(3). Without
 * $NOTIFY_SOCKET both calls do nothing. */
#ifndef NTX_SHARED_IPC_NOTIFY_H
#define NTX_SHARED_IPC_NOTIFY_H

/* Only for a process that will be unable to make a socket by the time it is ready. */
void notify_connect(void);

void notify_ready(void);

#endif
