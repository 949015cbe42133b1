# Compares the primitives with NVIDIA's. scripts/test-cuda sets OUT, CUDA and CUTE.

INCLUDES = -isystem $(CUTE) -isystem $(CUDA)/include -isystem $(CUDA)/include/cccl
SOURCES = layouts.cpp instructions.cu Makefile ../ptx.h ../tensor_core.cpp ../../../kernels/ptx.cuh
export PATH := $(CUDA)/bin:$(PATH)

# The stems are WINGBEAT_F16 and the architecture.
all: $(addprefix $(OUT)/,layouts-0 layouts-1 instructions-0-90 instructions-1-90 instructions-1-75)

$(OUT)/layouts-%: $(SOURCES)
	$(CXX) -std=c++20 -march=x86-64-v3 -ffunction-sections -Wl,--gc-sections $(INCLUDES) \
		-DWINGBEAT_F16=$* layouts.cpp ../tensor_core.cpp -o $@.program
	$@.program
	touch $@

$(OUT)/instructions-%: $(SOURCES)
	for theirs in 0 1; do \
		nvcc --cubin -DWINGBEAT_F16=$(subst -, -arch=sm_,$*) $(INCLUDES) -DTHEIRS=$$theirs instructions.cu -o $@.cubin && \
		cuobjdump --dump-sass $@.cubin >$@.$$theirs.sass || exit; \
	done
	grep --quiet HMMA $@.0.sass
	diff $@.0.sass $@.1.sass
	echo "our inline PTX assembles to the same machine code as NVIDIA's wrappers"
	touch $@
