// Cooperative threads that AddressSanitizer can follow.
#pragma once

#include <sanitizer/common_interface_defs.h>

#include <cstddef>
#include <cstdint>
#include <memory>

// swapcontext makes a system call, which would take most of the tests' time.
#if defined(__x86_64__) && defined(__ELF__) && !defined(SIMT_UCONTEXT)
extern "C" void simt_swap_stacks(void** save, void* restore);
asm(R"(
  .pushsection .text
simt_swap_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

namespace simt {
struct Registers {
  void start(void (*entry)(), char* stack, size_t size) {
    void** top = reinterpret_cast<void**>(stack + size);
    top[-2] = reinterpret_cast<void*>(entry);  // leaves the stack aligned as after a call
    pointer = top - 8;                         // below it, the six saved registers
  }
  void swap(Registers& next) { simt_swap_stacks(&pointer, next.pointer); }
  void* pointer = nullptr;
};
}  // namespace simt
#else
#include <ucontext.h>

namespace simt {
struct Registers {
  void start(void (*entry)(), char* stack, size_t size) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = size;
    makecontext(&context, entry, 0);
  }
  void swap(Registers& next) { swapcontext(&context, &next.context); }
  ucontext_t context = {};
};
}  // namespace simt
#endif

namespace simt {

// Runs `body` from the top each time it is resumed after finishing.
class Fibre {
 public:
  explicit Fibre(void (*body)()) : body_(body), stack_(new char[kStackBytes]) {
    registers_.start(enter, stack_.get(), kStackBytes);
  }

  // Runs this fibre until it yields or finishes.
  void resume() {
    current_ = this;
    void* fake_stack;
    __sanitizer_start_switch_fiber(&fake_stack, stack_.get(), kStackBytes);
    host_.swap(registers_);
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
  }

  static void yield() {
    void* fake_stack;
    __sanitizer_start_switch_fiber(&fake_stack, host_stack_, host_size_);
    current_->registers_.swap(host_);
    __sanitizer_finish_switch_fiber(fake_stack, &host_stack_, &host_size_);
  }

 private:
  static void enter() {
    __sanitizer_finish_switch_fiber(nullptr, &host_stack_, &host_size_);
    for (;; yield()) current_->body_();
  }

  static constexpr size_t kStackBytes = 1 << 17;
  static inline Fibre* current_;
  static inline Registers host_;
  static inline const void* host_stack_;
  static inline size_t host_size_;

  void (*body_)();
  std::unique_ptr<char[]> stack_;  // not zeroed: most of its pages are never touched
  Registers registers_;
};

}  // namespace simt
