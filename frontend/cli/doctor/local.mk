noinst_LIBRARIES += frontend/cli/doctor/libdoctor.a
frontend_cli_doctor_libdoctor_a_SOURCES = \
	frontend/cli/doctor/doctor.c frontend/cli/doctor/doctor.h \
	frontend/cli/doctor/exam.c frontend/cli/doctor/exam.h \
	frontend/cli/doctor/gpu.c \
	frontend/cli/doctor/memory.c \
	frontend/cli/doctor/pcie.c frontend/cli/doctor/pcie.h \
	frontend/cli/doctor/storage.c \
	frontend/cli/doctor/vfio.c

# Link HUB_LIBS and CLI_LIBS after this.
DOCTOR_LIBS = frontend/cli/doctor/libdoctor.a
