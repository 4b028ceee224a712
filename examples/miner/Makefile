# CUDA on a card, and plain C++ without one, so that the pack can be tried on any machine.
ifeq ($(GPUBENCH_DEVICE_KIND),gpu)
COMPILE = nvcc -O3 -arch=$(CUDA_ARCH) -x cu
else
COMPILE = $(CXX) -O2 -std=c++11
endif

all: miner miner-inline

miner: miner.cpp kernel.h
	$(COMPILE) miner.cpp -o $@

miner-inline: miner.cpp kernel.h
	$(COMPILE) -DINLINE=1 miner.cpp -o $@
