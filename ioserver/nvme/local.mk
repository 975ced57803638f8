ioserver_libioserver_a_SOURCES += \
	ioserver/nvme/controller.c ioserver/nvme/controller.h \
	ioserver/nvme/drive_source.c ioserver/nvme/drive_source.h \
	ioserver/nvme/iova.c ioserver/nvme/iova.h \
	ioserver/nvme/mmio.h \
	ioserver/nvme/pair.c ioserver/nvme/pair.h \
	ioserver/nvme/pci.c ioserver/nvme/pci.h \
	ioserver/nvme/prp.c ioserver/nvme/prp.h \
	ioserver/nvme/spec.h \
	ioserver/nvme/status.c ioserver/nvme/status.h \
	ioserver/nvme/vfio.c ioserver/nvme/vfio.h
