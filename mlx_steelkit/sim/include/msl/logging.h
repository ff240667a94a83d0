// <metal_logging>. Messages are dropped, as on a Mac where shader logging is off.

#if __METAL_VERSION__ >= 320

namespace metal {

struct os_log {
  constexpr os_log(const constant char*, const constant char*) constant {}

#define __SIM_LOG_LEVEL(name) \
  template <typename... Values> void name(const constant char*, Values...) const constant {}

  __SIM_LOG_LEVEL(log) __SIM_LOG_LEVEL(log_debug) __SIM_LOG_LEVEL(log_info)
  __SIM_LOG_LEVEL(log_error) __SIM_LOG_LEVEL(log_fault)
};

constexpr constant os_log os_log_default("", "");

} // namespace metal

#endif
