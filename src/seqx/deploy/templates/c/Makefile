# ONNXRUNTIME is a folder that holds ONNX Runtime's include/ and lib/.
ONNXRUNTIME ?= /usr/local
CFLAGS ?= -std=c99 -O2 -Wall
PROGRAMS := $(basename $(wildcard check.c generate.c))

all: $(PROGRAMS)

$(PROGRAMS): %: %.c stream.c stream.h hops.h model.h
	$(CC) $(CFLAGS) -I"$(ONNXRUNTIME)/include" -I"$(ONNXRUNTIME)/include/onnxruntime" \
		-I"$(ONNXRUNTIME)/include/onnxruntime/core/session" $< stream.c -o $@ \
		-L"$(ONNXRUNTIME)/lib" -Wl,-rpath,"$(ONNXRUNTIME)/lib" -lonnxruntime -lm
