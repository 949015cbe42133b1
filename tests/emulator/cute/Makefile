# Compares the primitives with NVIDIA's. scripts/test-cuda sets OUT, CUDA and CUTE.

INCLUDES = -isystem $(CUTE) -isystem $(CUDA)/include -isystem $(CUDA)/include/cccl
SOURCES = layouts.cpp instructions.cu Makefile ../ptx.h ../tensor_core.cpp ../../../kernels/ptx.cuh
export PATH := $(CUDA)/bin:$(PATH)

# The stem is WINGBEAT_F16.
all: $(OUT)/passed-0 $(OUT)/passed-1

$(OUT)/passed-%: $(SOURCES)
	$(CXX) -std=c++20 -march=x86-64-v3 -ffunction-sections -Wl,--gc-sections $(INCLUDES) \
		-DWINGBEAT_F16=$* layouts.cpp ../tensor_core.cpp -o $@.layouts
	$@.layouts
	for theirs in 0 1; do \
		nvcc --cubin -arch=sm_90 $(INCLUDES) -DWINGBEAT_F16=$* -DTHEIRS=$$theirs instructions.cu -o $@.cubin && \
		cuobjdump --dump-sass $@.cubin >$@.$$theirs.sass || exit; \
	done
	grep --quiet HMMA $@.0.sass
	diff $@.0.sass $@.1.sass
	echo "our inline PTX assembles to the same machine code as NVIDIA's wrappers"
	touch $@
