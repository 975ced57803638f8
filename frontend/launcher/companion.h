/* Finds the file that holds a model's MTP layer, for models that are published without it. */
#ifndef NTX_FRONTEND_LAUNCHER_COMPANION_H
#define NTX_FRONTEND_LAUNCHER_COMPANION_H

/* "mtp-NAME-QUANT.gguf" in the folder of `model_path`, whose own name starts with "NAME-"; or just
 * that name after "mtp-". Of several, it is the one with the longest NAME. The caller frees the
 * path, which is NULL if there is none. */
char *companion_find(const char *model_path);

#endif
