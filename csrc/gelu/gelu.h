// GELU in its tanh form, in place. CPU only: torch's takes a sixteenth of SigLIP's time there.
#pragma once

#include <cstdint>

#include "common/isa.h"

namespace unghost {

UNGHOST_DECLARE_KERNEL(void tanh_gelu(float* values, int64_t count, int threads))

}  // namespace unghost
