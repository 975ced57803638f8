/* NVIDIA's device files. Where no display server or udev rule has made them since the boot, CUDA
 * does so through the set-uid nvidia-modprobe, which it cannot run under no_new_privs. */
#ifndef NTX_FRONTEND_LAUNCHER_NVIDIA_H
#define NTX_FRONTEND_LAUNCHER_NVIDIA_H

/* For root: has the driver's own tools make any that are missing. A failure gets only a note. */
void nvidia_make_devices(void);

#endif
