/* The caches of experts as the device sees them in a pass that it runs by itself: the table and the
 * lists of spare slots of kernels/fetch.h. They go to the device before the pass, and the lists
 * come back after it. In between, the host must give no slot to any expert. */
#ifndef NTX_GPUWORKER_WEIGHTS_DEVICE_TABLE_H
#define NTX_GPUWORKER_WEIGHTS_DEVICE_TABLE_H

#include "gpuworker/weights/expert_cache.h"

struct device_table;

/* Of device memory, which need only last for a pass. */
size_t device_table_bytes(const struct model *model);

struct device_table *device_table_new(struct expert_cache *x, struct err *err);
void device_table_free(struct device_table *table);

/* Lists the spare slots for a pass, and those in RAM too if it `may_read`. Returns false if there
 * are fewer than one layer may need. */
bool device_table_list_spares(struct device_table *table, uint32_t n_tokens, bool may_read);

/* These two are on the compute stream. The first fills in what `op` says of the table. `ring` may
 * be NULL. */
int device_table_upload(struct device_table *table, uint8_t *device, struct io_ring *ring,
                        struct kern_fetch *op, struct err *err);
int device_table_download(struct device_table *table, struct err *err);

struct kern_layer device_table_layer(const struct device_table *table, uint32_t layer);

/* Starts the background copies that the device has asked for. Returns how many it has in all. */
int device_table_start_copies(struct device_table *table, struct err *err);

/* For each chosen expert that came from storage. The next pass is expected to read as many. */
void device_table_count_read(struct device_table *table, uint32_t layer);

/* Once the download has ended: waits for the copies, and enters what the spare slots now hold. If
 * that is not known to be good, they are emptied. */
int device_table_adopt(struct device_table *table, bool is_good, struct err *err);

#endif
