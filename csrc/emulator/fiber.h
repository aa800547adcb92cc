// A stack for each emulated thread, and the switch between them.
#pragma once

#include <stddef.h>
#include <stdint.h>

#if defined(__SANITIZE_ADDRESS__)
#define MK_ASAN 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define MK_ASAN 1
#endif
#endif

#ifdef MK_ASAN
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#endif

// swapcontext makes a system call at each switch, which is twenty times slower.
#if defined(__x86_64__) && defined(__ELF__) && !defined(MK_PORTABLE_FIBERS)
#define MK_REGISTER_SWITCH 1
extern "C" void mk_switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl mk_switch_stack
  .hidden mk_switch_stack
mk_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#else
#include <ucontext.h>
#endif

namespace emulator {

// A default Fiber stands for the calling thread's own stack.
class Fiber {
 public:
  // `entry` must call arrive() first, and must never return.
  void reset(char* stack, size_t size, void (*entry)()) {
    stack_ = stack;
    size_ = size;
#ifdef MK_ASAN
    __asan_unpoison_memory_region(stack + size - top_frames, top_frames);
#endif
#ifdef MK_REGISTER_SWITCH
    void** top = reinterpret_cast<void**>(stack + size);
    top[-1] = nullptr;  // where a call would have left its return address
    top[-2] = reinterpret_cast<void*>(entry);
    pointer_ = top - 8;
#else
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack;
    context_.uc_stack.ss_size = size;
    makecontext(&context_, entry, 0);
#endif
  }

  // Returns when something switches back, which is never if `last`.
  void switch_to(Fiber& other, [[maybe_unused]] bool last = false) {
    previous_ = this;
    void* fake_stack = nullptr;
#ifdef MK_ASAN
    __sanitizer_start_switch_fiber(last ? nullptr : &fake_stack, other.stack_, other.size_);
#endif
#ifdef MK_REGISTER_SWITCH
    mk_switch_stack(&pointer_, other.pointer_);
#else
    swapcontext(&context_, &other.context_);
#endif
    arrive(fake_stack);
  }

  static void arrive([[maybe_unused]] void* fake_stack = nullptr) {
#ifdef MK_ASAN
    __sanitizer_finish_switch_fiber(fake_stack, &previous_->stack_, &previous_->size_);
#endif
  }

 private:
  // A fiber's last frames never return, so ASan still has them marked.
  static constexpr size_t top_frames = 4096;

  static inline Fiber* previous_;
  const void* stack_ = nullptr;
  size_t size_ = 0;
#ifdef MK_REGISTER_SWITCH
  void* pointer_ = nullptr;
#else
  ucontext_t context_;
#endif
};

}  // namespace emulator
