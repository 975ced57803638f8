shared_libshared_a_SOURCES += \
	shared/model/half.h \
	shared/model/quant.c shared/model/quant.h
