"""What both back ends share: C printing, the memory plan, the C ABI, the toolchain and its cache."""
