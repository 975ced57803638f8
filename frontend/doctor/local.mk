noinst_LIBRARIES += frontend/doctor/libdoctor.a
frontend_doctor_libdoctor_a_SOURCES = \
	frontend/doctor/doctor.c frontend/doctor/doctor.h \
	frontend/doctor/exam.c frontend/doctor/exam.h \
	frontend/doctor/gpu.c \
	frontend/doctor/memory.c \
	frontend/doctor/pcie.c frontend/doctor/pcie.h \
	frontend/doctor/storage.c \
	frontend/doctor/vfio.c

# Link HUB_LIBS and CLI_LIBS after this.
DOCTOR_LIBS = frontend/doctor/libdoctor.a
