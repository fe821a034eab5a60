// Switches between stacks. A kernel's threads switch at every warp instruction, so this must take
// nanoseconds.
#pragma once

#include <stddef.h>

#ifdef __x86_64__

// Keeps the registers that a call must preserve on this stack, and takes the other stack's.
__attribute__((naked, noipa)) static void switch_stacks(void** /* from */, void* /* to */) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

class Fiber {
 public:
  // `entry` must not return.
  void prepare(char* stack, size_t bytes, void (*entry)()) {
    void** end = reinterpret_cast<void**>(stack + bytes);
    end[-1] = nullptr;
    end[-2] = reinterpret_cast<void*>(entry);
    top_ = end - 8;
  }

  void switch_to(Fiber& other) { switch_stacks(&top_, other.top_); }

 private:
  void* top_ = nullptr;
};

#else

#include <ucontext.h>

// Portable, but with a system call in each switch.
class Fiber {
 public:
  void prepare(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&context_);
    context_.uc_stack = {stack, 0, bytes};
    makecontext(&context_, entry, 0);
  }

  void switch_to(Fiber& other) { swapcontext(&context_, &other.context_); }

 private:
  ucontext_t context_;
};

#endif
