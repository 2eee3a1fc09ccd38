// A plugin for qemu-user. At each marker that runner.cpp makes, it logs how many instructions have run.
#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>

// Distributions leave out QEMU's header, so the few functions that are needed are declared here.
typedef uint64_t plugin_id;
typedef struct qemu_plugin_tb block;
size_t qemu_plugin_tb_n_insns(const block*);
void qemu_plugin_register_vcpu_tb_exec_cb(block*, void (*)(unsigned, void*), int register_use, void* user_data);
void qemu_plugin_register_vcpu_tb_trans_cb(plugin_id, void (*)(plugin_id, block*));
void qemu_plugin_register_vcpu_syscall_cb(plugin_id, void (*)(plugin_id, unsigned, int64_t));

#define MARKER 0x7e57

int qemu_plugin_version = INTERFACE_VERSION;
static uint64_t total;  // The runner has one thread.

static void on_execution(unsigned cpu, void* length) { total += (uintptr_t)length; }

static void on_translation(plugin_id id, block* code) {
  qemu_plugin_register_vcpu_tb_exec_cb(code, on_execution, 0, (void*)qemu_plugin_tb_n_insns(code));
}

static void on_system_call(plugin_id id, unsigned cpu, int64_t number) {
  if (number == MARKER) fprintf(stderr, "[executed %" PRIu64 "]\n", total);
}

int qemu_plugin_install(plugin_id id, const void* info, int count, char** arguments) {
  qemu_plugin_register_vcpu_syscall_cb(id, on_system_call);
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
  return 0;
}
