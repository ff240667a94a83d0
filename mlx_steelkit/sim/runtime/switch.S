// u64 __sim_switch(void** from, void* to, u64 result)
//
// Saves the callee-saved registers on this stack and resumes another, where the call
// returns `result`. It leaves by an indirect jump: the resumed fiber is at another call
// site, so a return instruction would be mispredicted every time.

#if defined(__APPLE__)
#define SWITCH ___sim_switch
  .private_extern SWITCH
#else
#define SWITCH __sim_switch
  .hidden SWITCH
#endif

  .text
  .globl SWITCH
  .p2align 4
SWITCH:

#if defined(__x86_64__)
  push %rbp
  push %rbx
  push %r12
  push %r13
  push %r14
  push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15
  pop %r14
  pop %r13
  pop %r12
  pop %rbx
  pop %rbp
  pop %rcx
  mov %rdx, %rax
  jmp *%rcx

#elif defined(__aarch64__)
  stp d8, d9, [sp, #-160]!
  stp d10, d11, [sp, #16]
  stp d12, d13, [sp, #32]
  stp d14, d15, [sp, #48]
  stp x19, x20, [sp, #64]
  stp x21, x22, [sp, #80]
  stp x23, x24, [sp, #96]
  stp x25, x26, [sp, #112]
  stp x27, x28, [sp, #128]
  stp x29, x30, [sp, #144]
  mov x9, sp
  str x9, [x0]
  mov sp, x1
  ldp d10, d11, [sp, #16]
  ldp d12, d13, [sp, #32]
  ldp d14, d15, [sp, #48]
  ldp x19, x20, [sp, #64]
  ldp x21, x22, [sp, #80]
  ldp x23, x24, [sp, #96]
  ldp x25, x26, [sp, #112]
  ldp x27, x28, [sp, #128]
  ldp x29, x30, [sp, #144]
  ldp d8, d9, [sp], #160
  mov x0, x2
  br x30
#endif
