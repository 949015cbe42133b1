# Builds the stand-in libcuda into OUT. scripts/emulated-gpu sets OUT, CUDA and SANITIZE.

CXXFLAGS = -std=c++20 -O2 -g1 -march=x86-64-v3 -ffp-contract=off -fno-strict-aliasing -fPIC \
	-fno-semantic-interposition -fcf-protection=none -Wall -Werror -isystem $(CUDA)/include $(SANITIZE)

# The second name is the one that a toolkit gives the driver, and that tests look it up by.
$(OUT)/libcuda.so: $(OUT)/libcuda.so.1
	ln -sf libcuda.so.1 $@

$(OUT)/libcuda.so.1: $(addprefix $(OUT)/,bf16.o f16.o driver.o machine.o counts.o ordering.o tensor_core.o)
	$(CXX) -shared -Wl,-z,nodelete $(SANITIZE) $^ -o $@

$(OUT)/bf16.o $(OUT)/f16.o: kernels.cpp ptx.h counts.h machine.h ordering.h tensor_core.h Makefile $(wildcard ../../kernels/*)
	$(CXX) $(CXXFLAGS) -DWINGBEAT_F16=$(if $(findstring bf16,$(@F)),0,1) -c $< -o $@

# These touch only registers and the emulator's own state, which the sanitizer has no need to watch.
$(OUT)/tensor_core.o $(OUT)/machine.o $(OUT)/ordering.o: override SANITIZE =

$(OUT)/%.o: %.cpp $(wildcard *.h) Makefile
	$(CXX) $(CXXFLAGS) -c $< -o $@
