shared_libshared_a_SOURCES += \
	shared/model/gguf.c shared/model/gguf.h \
	shared/model/gguf_sniff.c shared/model/gguf_sniff.h \
	shared/model/half.h \
	shared/model/quant.c shared/model/quant.h \
	shared/model/quant_codes.c shared/model/quant_codes.h \
	shared/model/quant_groups.c shared/model/quant_groups.h
